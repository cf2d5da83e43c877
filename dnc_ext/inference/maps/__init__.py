"""Maps of large images: tile by tile from labeled tiles, or pixel by pixel from drawn labels."""
