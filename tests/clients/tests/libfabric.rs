//! Remote reads and writes between two processes' pooled blocks, through libfabric on loopback.

use std::env;
use std::path::Path;
use std::process::Command;

use usmpool_clients::installed;
use usmpool_test_support::stdout_of;

#[test]
fn a_subscription_registers_far_less_than_each_block_and_every_byte_arrives() {
    let (package, folder) = (Path::new(env!("CARGO_MANIFEST_DIR")), tempfile::tempdir().unwrap());
    let (program, usmpool) = (folder.path().join("fabric"), folder.path().join("libusmpool.so.1"));
    let built = env::current_exe().unwrap().with_file_name("libusmpool_c.so");
    std::os::unix::fs::symlink(built, &usmpool).unwrap();
    let search_path = env::join_paths([installed("fabric/sonames"), folder.path().into()]).unwrap();

    let mut cc = Command::new("cc");
    cc.args(["-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-o"]).arg(&program);
    cc.arg("-isystem").arg(installed("fabric/usr/include"));
    cc.arg("-I").arg(package.join("../../bindings/c/include"));
    cc.args([package.join("programs/fabric/main.c"), usmpool]);
    cc.arg(installed("fabric/sonames/libfabric.so.1"));
    stdout_of(cc.env("LD_LIBRARY_PATH", &search_path));

    let registrations = |mode: &str, config: &str| -> usize {
        let mut command = Command::new(&program);
        command.env_clear().env("LD_LIBRARY_PATH", &search_path).args([mode, config]);
        let report = stdout_of(command.env("FI_PROVIDER", "tcp,ofi_rxm").env("FI_TCP_IFACE", "lo"));
        println!("{mode} with config {config:?}: {}", report.trim().replace('\n', " "));
        assert!(report.starts_with("provider=tcp") && report.contains("transfers=10000\n"));
        report.trim().rsplit('=').next().unwrap().parse().unwrap()
    };
    let each_block = registrations("blocks", "1");
    assert_eq!(each_block, 2 * 10_000);
    for config in ["1", "vmm=off"] {
        // Each process starts from nothing ten times.
        assert!((2 * 10..each_block / 10).contains(&registrations("ranges", config)));
    }
}
