//! What is particular to the CUDA back end. The conformance and sharing suites have the rest.

mod loading;
