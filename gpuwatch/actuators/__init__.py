"""What changes the world outside gpuwatch. Only `control` calls these."""
