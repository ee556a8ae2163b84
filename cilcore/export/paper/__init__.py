"""The parts of a paper: the results table, the methods paragraph, the bibliography and the figures."""
