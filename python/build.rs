//! Makes the module stand in for `libstreampool.so`, so that C libraries share its pools.

use std::path::Path;

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libstreampool.so");
    // Its own calls stay inside it, even if another copy of the C library is loaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");

    // The wheel takes this from our output folder. Cargo builds it three folders up, for the command.
    let name = "libstreampool_preload.so";
    let link = Path::new(&std::env::var_os("OUT_DIR").expect("cargo sets it")).join(name);
    if !link.is_symlink() {
        std::os::unix::fs::symlink(Path::new("../../../deps").join(name), link).expect("a link");
    }
}
