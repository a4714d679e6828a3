"""Models as servers read them: one module for each format, and calibration for their grids."""
