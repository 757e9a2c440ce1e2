"""The benchmark behind `make bench`. docs/performance.md describes its method."""

# One run's figures by name; one section's runs by label; and all sections by name.
Figures = dict[str, float]
Table = dict[str, Figures]
Results = dict[str, Table]
