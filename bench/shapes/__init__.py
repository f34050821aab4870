"""Every public function beside its best peer, on shapes far from those of the real data sets."""
