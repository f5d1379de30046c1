"""Values as they pass between sides, and the files that hold them."""
