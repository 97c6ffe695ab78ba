"""Why a peak is as high as it is, and what to try. Nothing here prints or draws."""
