//! Keeps a process to one copy of the shared library, and so to one pool per device.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // The loader knows a library by this name, whichever path it was first opened by.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libstreampool.so");
        // Blocks outlive the plug-in that allocated them, so `dlclose` must not unload the pools.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }
}
