"""Other libraries' signatures, served by `pla.kernels`. None of these modules needs the library that it mirrors."""
