"""`fewdistill label`: a local page whose model learns as pictures are labelled."""
