"""What a run will need, and the mesh, layout and micro-batch that suit its hardware."""
