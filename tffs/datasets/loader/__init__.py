"""The Loader: it plans an epoch, fetches its samples, makes batches of them and counts them."""
