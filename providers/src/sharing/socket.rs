//! Passing a handle and its descriptors over a Unix stream socket.
//!
//! A message is the handle's bytes, then one byte for each batch of descriptors, then a last byte.
//! The descriptors are those that the handle names, in order, and then the exporter's pidfd if it has one.

#![forbid(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketType, sockopt,
};

use super::IpcHandle;
use super::error::{IpcError, Result};
use super::handle::Attached;
use crate::backends::os::failed;
use crate::traits::{ErrorKind, NoCancel, ProviderError};

/// The kernel takes at most 253 at a time.
const BATCH: usize = 128;
const SPACE: usize = rustix::cmsg_space!(ScmRights(BATCH));
const MORE: u8 = b'+';
const END: u8 = b'.';

impl IpcHandle {
    /// Sends it over a connected Unix stream socket, with its descriptors if it is an export's or
    /// was received. The receiver then needs no permission over the exporter.
    ///
    /// After an error, part of the message may be in the socket, so close it.
    pub fn send(&self, socket: impl AsFd, timeout: Duration) -> Result<()> {
        let socket = TimedSocket::new(socket.as_fd(), timeout)?;
        socket.send(&self.to_bytes(), &[])?;
        let descriptors: Vec<_> =
            self.attached.by_number.values().chain(&self.attached.pidfd).map(AsFd::as_fd).collect();
        descriptors.chunks(BATCH).try_for_each(|batch| socket.send(&[MORE], batch))?;
        socket.send(&[END], &[])
    }

    /// Receives what [`send`](Self::send) sent, and not a byte more. The handle keeps the
    /// descriptors until it is dropped.
    ///
    /// After an error, part of a message may have been read, so close the socket.
    pub fn receive(socket: impl AsFd, timeout: Duration) -> Result<Self> {
        let _no_cancel = NoCancel::enter();
        let (socket, mut descriptors) = (TimedSocket::new(socket.as_fd(), timeout)?, Vec::new());
        let mut bytes = vec![0; Self::PREFIX_LEN];
        socket.receive(&mut bytes, &mut descriptors)?;
        bytes.resize(Self::encoded_len(&bytes)?, 0);
        socket.receive(&mut bytes[Self::PREFIX_LEN..], &mut descriptors)?;
        let mut handle = Self::from_bytes(&bytes)?;
        let (numbers, mut mark) = (handle.descriptor_numbers(), [MORE]);
        for _ in 0..=(numbers.len() + 1).div_ceil(BATCH) {
            if mark == [MORE] {
                socket.receive(&mut mark, &mut descriptors)?;
            }
        }
        if mark != [END] || ![0, numbers.len(), numbers.len() + 1].contains(&descriptors.len()) {
            return Err(IpcError::Corrupt);
        }
        let mut descriptors = descriptors.into_iter().map(Arc::new);
        let by_number = numbers.into_iter().zip(&mut descriptors).collect();
        handle.attached = Attached { by_number, pidfd: descriptors.next() }.into();
        Ok(handle)
    }
}

/// A socket, used without blocking whatever its own mode.
struct TimedSocket<'a> {
    socket: BorrowedFd<'a>,
    start: Instant,
    timeout: Duration,
}

impl<'a> TimedSocket<'a> {
    fn new(socket: BorrowedFd<'a>, timeout: Duration) -> Result<Self> {
        let sort = (sockopt::socket_domain(socket), sockopt::socket_type(socket));
        if sort != (Ok(AddressFamily::UNIX), Ok(SocketType::STREAM)) {
            let message = "the descriptor is not a Unix stream socket";
            return Err(ProviderError::new(ErrorKind::InvalidArgument, message).into());
        }
        Ok(Self { socket, start: Instant::now(), timeout })
    }

    /// Repeats `call` whenever the socket is `ready`, until it has moved some bytes.
    fn when_ready(
        &self,
        ready: PollFlags,
        mut call: impl FnMut() -> rustix::io::Result<usize>,
    ) -> Result<usize> {
        const LONGEST_POLL: Duration = Duration::from_secs(3600);
        loop {
            match call() {
                Ok(0) | Err(Errno::PIPE | Errno::CONNRESET) => return Err(IpcError::PeerGone),
                Ok(count) => return Ok(count),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(errno) => return Err(failed("passing a handle")(errno).into()),
            }
            let left = self.timeout.checked_sub(self.start.elapsed()).ok_or(IpcError::TimedOut)?;
            let left = Timespec::try_from(left.min(LONGEST_POLL)).unwrap_or_default();
            // What went wrong shows in the next call.
            let _ = poll(&mut [PollFd::new(&self.socket, ready)], Some(&left));
        }
    }

    /// Descriptors go with a single byte.
    fn send(&self, mut bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        let mut space = [MaybeUninit::uninit(); SPACE];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        while !bytes.is_empty() {
            let send = || net::sendmsg(self.socket, &[IoSlice::new(bytes)], &mut control, flags);
            bytes = &bytes[self.when_ready(PollFlags::OUT, send)?..];
        }
        Ok(())
    }

    fn receive(&self, bytes: &mut [u8], descriptors: &mut Vec<OwnedFd>) -> Result<()> {
        let (flags, mut done) = (RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC, 0);
        while done < bytes.len() {
            done += self.when_ready(PollFlags::IN, || {
                // With room for the credentials that the socket's owner may have asked for.
                let mut space = [MaybeUninit::uninit(); 2 * SPACE];
                let mut control = RecvAncillaryBuffer::new(&mut space);
                let rest = &mut [IoSliceMut::new(&mut bytes[done..])];
                let message = net::recvmsg(self.socket, rest, &mut control, flags)?;
                for item in control.drain() {
                    if let RecvAncillaryMessage::ScmRights(received) = item {
                        descriptors.extend(received);
                    }
                }
                match message.flags.contains(ReturnFlags::CTRUNC) {
                    true => Err(Errno::MFILE),
                    false => Ok(message.bytes),
                }
            })?;
        }
        Ok(())
    }
}
