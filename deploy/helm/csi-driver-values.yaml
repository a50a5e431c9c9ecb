# Values for the chart of cert-manager's CSI driver, which by default tolerates no taint.
# Every pod of sdcp gets its certificates from the driver on its own node, so the driver must run
# on GPU, spot and other tainted nodes too.
tolerations: [{operator: Exists}]
