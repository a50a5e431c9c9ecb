"""The verifier: runs the target model, and alone commits output."""
