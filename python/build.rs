//! Makes the module stand in for `libstreampool.so`, so that C libraries share its pools.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libstreampool.so");
    // Its own calls stay inside it, even if another copy of the C library is loaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic-functions");
}
