"""One machine: engines, storage, images and the link to each guest."""
