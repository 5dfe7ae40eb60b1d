//! Tests that take two processes.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, fs};

const PEER_VARIABLE: &str = "USMPOOL_TESTS_PEER";

/// One end of a Unix socket to the other process.
#[derive(Debug)]
pub struct Link {
    socket: UnixStream,
    /// The second process, in the first.
    child: Option<Child>,
}

/// Runs `first` here and `second` in a new process, which has to exit with 0 unless it is killed.
///
/// Call this at most once in the body of an [`Alone`](crate::Alone). The new process
/// runs that body up to this call too, and exits after `second`.
pub fn with_peer(first: impl FnOnce(&mut Link), second: impl FnOnce(&mut Link)) {
    if env::var_os(PEER_VARIABLE).is_some() {
        let socket = io::stdin().as_fd().try_clone_to_owned().expect("there is a socket");
        second(&mut Link::new(socket.into(), None));
        std::process::exit(0);
    }
    let (ours, theirs) = UnixStream::pair().expect("a pair of sockets");
    let child = Command::new(env::current_exe().expect("the test has a path"))
        .args(env::args_os().skip(1))
        .env(PEER_VARIABLE, "1")
        .stdin(OwnedFd::from(theirs))
        .spawn();
    let mut link = Link::new(ours, Some(child.expect("the second process starts")));
    first(&mut link);
    drop(link.socket);
    if let Some(mut child) = link.child {
        assert!(child.wait().expect("it is our child").success(), "the second process failed");
    }
}

impl Link {
    /// The longest wait for the other process.
    pub const PATIENCE: Duration = Duration::from_secs(60);

    fn new(socket: UnixStream, child: Option<Child>) -> Self {
        socket.set_read_timeout(Some(Self::PATIENCE)).expect("it is a socket");
        Self { socket, child }
    }

    /// Sends a message.
    pub fn send(&self, bytes: &[u8]) {
        let message = [&bytes.len().to_ne_bytes(), bytes].concat();
        (&self.socket).write_all(&message).expect("the other process is there");
    }

    /// Receives a message.
    #[track_caller]
    pub fn receive(&self) -> Vec<u8> {
        let mut len = [0; size_of::<usize>()];
        (&self.socket).read_exact(&mut len).expect("the other process sends");
        let mut bytes = vec![0; usize::from_ne_bytes(len)];
        (&self.socket).read_exact(&mut bytes).expect("the other process sends");
        bytes
    }

    /// Waits until both processes have called this.
    #[track_caller]
    pub fn meet(&self) {
        self.send(&[]);
        assert_eq!(self.receive(), []);
    }

    /// Kills the second process, and waits for its end.
    pub fn kill_peer(&mut self) {
        let mut child = self.child.take().expect("this is the first process");
        child.kill().and_then(|()| child.wait()).expect("it is our child");
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// This process's descriptors, each with whether it is close-on-exec.
pub fn open_descriptors() -> BTreeMap<RawFd, bool> {
    let names = fs::read_dir("/proc/self/fd").expect("/proc is there").flatten();
    let numbers: Vec<RawFd> =
        names.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    // SAFETY: it only reads flags. The listing's own descriptor is closed by now, and fails.
    let flags = numbers.into_iter().map(|it| (it, unsafe { libc::fcntl(it, libc::F_GETFD) }));
    flags.filter(|it| it.1 >= 0).map(|(it, flags)| (it, flags & libc::FD_CLOEXEC != 0)).collect()
}
