# `frcnn doctor` has no keys.
{}
