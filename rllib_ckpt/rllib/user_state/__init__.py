"""The attributes of the user's objects: finding, saving and merging them."""
