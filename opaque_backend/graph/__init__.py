"""From a torch graph to a Plan. Needs neither JAX nor torch-xla."""
