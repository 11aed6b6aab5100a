//! The build script of a crate that uses `export!`.

fn main() {
    println!("cargo::rerun-if-changed=../abi/plugin_build.rs");
    // NCCL unloads a plugin with its last communicator, but a transport's threads live on.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // A table must lead to this library's code when another copy is loaded as well.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-Bsymbolic");
}
