//! Tells the crate whether it is being optimised. If not, forcing the vector primitives inline would take the compiler
//! minutes and gigabytes.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(optimised)");
    if std::env::var("OPT_LEVEL").as_deref() == Ok("0") {
        println!(
            "cargo::warning=the kernels will be very slow; set opt-level = 3 in [profile.dev.package.monojog-cpu]"
        );
    } else {
        println!("cargo::rustc-cfg=optimised");
    }
}
