//! Compiles `bpf/` and generates its Rust skeletons.

use std::{env, path::PathBuf, process::Command};

use libbpf_cargo::SkeletonBuilder;

const OBJECTS: [&str; 3] = ["router", "tracer", "calls"];

/// `$CLANG`, or else the newest that is installed: distributions name it by version.
fn clang() -> String {
    env::var("CLANG").ok().unwrap_or_else(|| {
        let versioned = (19..=30).rev().map(|version| format!("clang-{version}"));
        versioned
            .chain(["clang".to_owned()])
            .find(|name| Command::new(name).arg("--version").output().is_ok())
            .expect("clang is needed to compile BPF: run scripts/build, or set CLANG")
    })
}

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    // <linux/bpf.h> includes <asm/types.h>, which Debian keeps under the machine's own triple.
    let asm = format!("/usr/include/{}-linux-gnu", env::consts::ARCH);
    let clang = clang();
    for object in OBJECTS {
        SkeletonBuilder::new()
            .source(format!("bpf/{object}.bpf.c"))
            .obj(out.join(format!("{object}.bpf.o")))
            .clang(&clang)
            .clang_args([
                "-std=gnu23",
                "-I.",
                "-idirafter",
                &asm,
                "-mcpu=v2",
                "-Wall",
                "-Wsign-compare",
                "-Werror",
            ])
            .build_and_generate(out.join(format!("{object}.skel.rs")))
            .unwrap_or_else(|error| panic!("{error:#}"));
    }
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-changed=vmlinux.h");
    println!("cargo::rerun-if-env-changed=CLANG");
}
