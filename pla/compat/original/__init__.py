"""The signatures of T-Head's PLA, served by `pla.kernels`. Import them from `pla.decode` and `pla.prefill`."""
