"""A normalising flow that bends a Dirichlet toward its teacher's samples."""
