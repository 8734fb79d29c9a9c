//! Shrunk programs that once failed.
