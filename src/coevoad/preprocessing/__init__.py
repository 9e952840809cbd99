"""From a decoded image to the square views that the encoders take: resizing, tiling, masks and quality statistics."""
