"""Large GETs between cache daemons, in HTTP/1.1 on the same port, under an ALPN name of ours.

HTTP/2's framing in Python costs more than TLS does, and halves the speed at which KV moves.
"""
