"""From priors, a design and a likelihood to a posterior. It knows no data frame and no term by name."""
