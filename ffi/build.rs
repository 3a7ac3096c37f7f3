//! Gives the shared library its soname.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libheirlock.so.1");
    // The thread of a cancelled connect outlives every handle, so `dlclose` must leave the code.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
