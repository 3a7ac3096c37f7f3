//! Gives the library the soname of the one that it stands in for.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libdlm_lt.so.3");
}
