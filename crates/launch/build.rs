//! Builds the library that `fit` preloads, so that the binary can carry it.
//!
//! Stable Cargo cannot depend on another crate's shared object, and this one needs its own profile
//! whatever ours is. It has no dependency but `fit`, so two calls of the compiler make it.

use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// To work this out at each start would take most of the time that `fit` adds to a command.
fn export_hash(library: &Path) -> Result<(), Box<dyn Error>> {
    let mut hash = DefaultHasher::new();
    fs::read(library)?.hash(&mut hash);
    println!("cargo::rustc-env=PRELOAD_HASH={:016x}", hash.finish());
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../fit/src\ncargo::rerun-if-changed=../preload/src");
    let (out, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    let (rlib, library) = (out.join("libfit.rlib"), out.join("preload.so"));
    let arch = env::var("CARGO_CFG_TARGET_ARCH")?;
    if !["x86_64", "aarch64"].contains(&&*arch) {
        fs::write(&library, [])?;
        return export_hash(&library);
    }
    let rustc = |name: &str, kind: &str| {
        let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.args([
            "--edition=2024",
            "--crate-name",
            name,
            "--crate-type",
            kind,
            "--target",
            &target,
        ]);
        rustc.args(["-Cpanic=abort", "-Copt-level=s", "-Ccodegen-units=1"]);
        rustc.arg(format!("../{name}/src/lib.rs"));
        rustc
    };
    let (mut fit, mut preload) = (rustc("fit", "rlib"), rustc("preload", "cdylib"));
    fit.arg("-o").arg(&rlib);
    preload.arg("-o").arg(&library).arg("--extern").arg(format!("fit={}", rlib.display()));
    preload.args([
        "--cfg=shared_object",
        "-Clto",
        "-Cstrip=symbols",
        "-Ctarget-feature=-crt-static",
    ]);
    // It needs no C library, so Rust's own linker will do for any other target.
    preload.args(match env::var("HOST")? == target {
        true => ["-Clink-arg=-nostdlib", "-Clink-arg=-Wl,-Bsymbolic"].as_slice(),
        false => &["-Clinker=rust-lld", "-Clinker-flavor=ld.lld", "-Clink-arg=-Bsymbolic"],
    });
    for mut step in [fit, preload] {
        if !step.status()?.success() {
            return Err(format!("cannot build the preloaded library: {step:?} failed").into());
        }
    }
    export_hash(&library)
}
