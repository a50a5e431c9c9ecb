//! CPU kernels for scoring.
