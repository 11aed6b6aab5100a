//! Compiles the kernels for the CPU and for every GPU target, and embeds the results.

#[path = "packaging/build_command.rs"]
mod command;

use std::env;
use std::fmt::Write as _;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Mutex;
use std::thread;

const DEFAULT_TARGETS: &str = "gfx908,gfx90a,gfx942,gfx950,gfx1030,gfx1034,gfx1100,gfx1101,\
    gfx1151,gfx1200,gfx1201,gfx10-3-generic,gfx11-generic,gfx12-generic,sm_80,sm_90,sm_100,sm_120";

/// The driver compiles this PTX for any NVIDIA GPU that has no cubin.
const PTX_TARGET: &str = "sm_70";

/// From this target on, the kernels convert fp8 and bf16 in hardware, and have a PTX of their own.
const FIRST_WITH_FP8: u32 = 90;

/// ptxas needs more registers for this target, so it gets smaller batches.
const SHORT_OF_REGISTERS: &str = "sm_120";

/// The root of the kernels' includes.
const KERNELS: &str = "kernels-hip";
const HOST_ONLY_HEADERS: [&str; 2] = ["platform_cpu.h", "prims/host_loops.h"];

const FLAGS: [&str; 8] = [
    "-std=c++20",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-exceptions",
    "-fno-rtti",
    "-Wall",
    "-Wextra",
    "-O2",
];

const DEVICE_FLAGS: [&str; 2] = ["-fno-gpu-flush-denormals-to-zero", "-fno-slp-vectorize"];

type Result<T> = std::result::Result<T, String>;

fn main() -> ExitCode {
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("error: {message}");
            ExitCode::FAILURE
        }
    }
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-changed=kernels-hip");
    println!("cargo::rerun-if-changed=kernels-cuda");
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let list = variable("OXCCL_GPU_TARGETS").unwrap_or_else(|| DEFAULT_TARGETS.into());
    let targets = list.split([',', ';', ' ']).filter(|name| !name.is_empty() && *name != "none");
    let (amd, nvidia): (Vec<_>, Vec<_>) = targets.partition(|name| name.starts_with("gfx"));
    if let Some(name) = nvidia.iter().find(|name| !name.starts_with("sm_")) {
        return Err(format!("OXCCL_GPU_TARGETS names {name}; use gfxNNN, sm_NN or none"));
    }

    let clang = variable("OXCCL_CLANG").unwrap_or_else(|| "clang-22".into());
    let strict = variable("OXCCL_WERROR").is_some_and(|value| value == "1");
    let compiler = Compiler { found: runs(&clang), clang, strict, out: &out };
    if !compiler.found && (!amd.is_empty() || !nvidia.is_empty()) {
        return Err(format!(
            "no GPU compiler: cannot run {}. Run scripts/setup, or set OXCCL_CLANG to clang 22 or \
             later, or set OXCCL_GPU_TARGETS=none to build the host back end alone",
            compiler.clang
        ));
    }

    let mut jobs: Vec<Job> = vec![Box::new(|| compiler.host())];
    let mut images = amd.clone();
    jobs.extend(amd.iter().map(|target| Box::new(|| compiler.amd(target)) as Job));
    if !nvidia.is_empty() {
        compiler.ptx("ptx", PTX_TARGET, &[])?;
        deflate_ptx(&out).map_err(|error| format!("cannot compress the PTX: {error}"))?;
        images.push("ptx.deflate");
        let ptxas = variable("OXCCL_PTXAS").unwrap_or_else(|| "ptxas".into());
        if runs(&ptxas) {
            images.extend(&nvidia);
            for target in &nvidia {
                let (compiler, ptxas) = (&compiler, ptxas.clone());
                jobs.push(Box::new(move || compiler.cubin(&ptxas, target)));
            }
        } else {
            println!(
                "cargo::warning=cannot run {ptxas}, so NVIDIA's driver will compile the kernels \
                 at first use; set OXCCL_PTXAS to embed machine code"
            );
        }
    }
    run_all(jobs)?;
    command::build(&out)?;
    embed_amd_source(&out).map_err(|error| format!("cannot embed the kernel source: {error}"))?;

    let mut table = String::from("&[\n");
    for name in images {
        let path = out.join(name);
        let _ = writeln!(table, "    ({name:?}, &Aligned(*include_bytes!({path:?}))),");
    }
    fs::write(out.join("images.rs"), table + "]\n").map_err(|error| error.to_string())
}

/// The text would be a seventh of the library, and few GPUs need it.
fn deflate_ptx(out: &Path) -> io::Result<()> {
    let c_string = [fs::read(out.join("ptx"))?, vec![0]].concat();
    fs::write(out.join("ptx.deflate"), miniz_oxide::deflate::compress_to_vec(&c_string, 6))
}

/// What hipRTC needs for a GPU that has no image: the entry file, its headers and our options.
fn embed_amd_source(out: &Path) -> io::Result<()> {
    let mut names = Vec::new();
    for folder in ["", "prims/", "exec/"] {
        for entry in fs::read_dir(Path::new(KERNELS).join(folder))? {
            names.push(format!("{folder}{}", entry?.file_name().display()));
        }
    }
    names.retain(|name| name.ends_with(".h") && !HOST_ONLY_HEADERS.contains(&name.as_str()));
    names.sort();
    names.insert(0, "kernels.hip".into());

    let mut code = String::from("pub static FILES: &[(&CStr, &CStr)] = &[\n");
    for name in names {
        let text = fs::read_to_string(Path::new(KERNELS).join(&name))?;
        let _ = writeln!(code, "    (c{name:?}, c{text:?}),");
    }
    code += "];\npub static OPTIONS: &[&CStr] = &[\n";
    for option in FLAGS.iter().chain(&DEVICE_FLAGS).filter(|flag| !flag.starts_with("-W")) {
        let _ = writeln!(code, "    c{option:?},");
    }
    fs::write(out.join("amd_source.rs"), code + "];\n")
}

fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn runs(program: &str) -> bool {
    Command::new(program).arg("--version").output().is_ok_and(|output| output.status.success())
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output().map_err(|error| format!("cannot run {command:?}: {error}"))?;
    let messages = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        return Err(format!("{command:?} failed:\n{messages}"));
    }
    messages.lines().for_each(|line| println!("cargo::warning={line}"));
    Ok(())
}

type Job<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

fn run_all(jobs: Vec<Job>) -> Result<()> {
    let workers = env::var("NUM_JOBS").ok().and_then(|count| count.parse().ok()).unwrap_or(1);
    let queue = Mutex::new(jobs.into_iter());
    let next = || queue.lock().ok()?.next();
    thread::scope(|scope| {
        let work = || std::iter::from_fn(next).try_for_each(|job| job());
        let threads: Vec<_> = (0..workers).map(|_| scope.spawn(work)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a job panicked")?)
    })
}

struct Compiler<'a> {
    clang: String,
    found: bool,
    strict: bool,
    out: &'a Path,
}

impl Compiler<'_> {
    fn host(&self) -> Result<()> {
        let mut build = cc::Build::new();
        if self.found && env::var_os("CXX").is_none() {
            build.compiler(&self.clang);
        }
        build.cpp(true).cpp_link_stdlib(None).debug(false).warnings_into_errors(self.strict);
        build.define("OX_HOST_LOOPS", None).flags(FLAGS).include(KERNELS);
        let entries = fs::read_dir(KERNELS).map_err(|error| error.to_string())?;
        let paths = entries.flatten().map(|entry| entry.path());
        build.files(paths.filter(|path| path.to_string_lossy().ends_with("_cpu.cpp")));
        build.try_compile("oxccl_kernels").map_err(|error| error.to_string())
    }

    fn device(&self, image: &str) -> Command {
        let mut command = Command::new(&self.clang);
        command.args(FLAGS).args(DEVICE_FLAGS).args(["-I", KERNELS]);
        command.args(self.strict.then_some("-Werror")).arg("-o").arg(self.out.join(image));
        command
    }

    fn amd(&self, target: &str) -> Result<()> {
        // HIP 6 loads version 5 for an exact target; generic targets need version 6.
        let version = if target.ends_with("generic") { 6 } else { 5 };
        run(self
            .device(target)
            .args(["-x", "hip", "--offload-device-only", "--no-gpu-bundle-output"])
            .args(["-nogpulib", "-nogpuinc", "kernels-hip/kernels.hip"])
            .arg(format!("--offload-arch={target}"))
            .arg(format!("-mcode-object-version={version}")))
    }

    fn ptx(&self, image: &str, target: &str, flags: &[&str]) -> Result<()> {
        run(self
            .device(image)
            .args(flags)
            .args(["-x", "cuda", "--cuda-device-only", "--cuda-feature=+ptx78", "-S"])
            .args(["-nocudainc", "-nocudalib", "-Wno-unknown-cuda-version", "-fno-verbose-asm"])
            .args([&format!("--cuda-gpu-arch={target}"), "kernels-cuda/kernels.cu"]))
    }

    fn cubin(&self, ptxas: &str, target: &str) -> Result<()> {
        let number = target.trim_matches(|it: char| !it.is_ascii_digit()).parse().unwrap_or(0);
        let mut source = "ptx".to_string();
        if number >= FIRST_WITH_FP8 {
            source = format!("{target}.ptx");
            let flags = (target == SHORT_OF_REGISTERS).then_some("-DOX_SMALL_BATCHES");
            self.ptx(&source, &format!("sm_{FIRST_WITH_FP8}"), flags.as_slice())?;
        }
        run(Command::new(ptxas)
            .args([&format!("-arch={target}"), "--warn-on-spills", "--warn-on-local-memory-usage"])
            .args(self.strict.then_some("--warning-as-error"))
            .args([self.out.join(source), "-o".into(), self.out.join(target)]))
    }
}
