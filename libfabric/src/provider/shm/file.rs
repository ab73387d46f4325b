//! An endpoint's file, seen from outside: whose it is, and whether that endpoint is still open.

use super::{
    layout::{Layout, Protocol},
    names,
};
use nix::{
    errno::Errno,
    fcntl::{FcntlArg, fcntl},
    sys::signal::kill,
    unistd::Pid,
};
use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
};

const LONGEST_HEADER: usize = 256;

pub(super) struct EndpointFile {
    pub(super) file: File,
    pub(super) layout: &'static Layout,
    pub(super) owner: Owner,
    header: [u8; LONGEST_HEADER],
}

/// Tells apart the endpoints that have had one name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Owner {
    pub(super) inode: u64,
    pub(super) pid: i32,
    /// Where the endpoint has its file mapped.
    pub(super) base_address: usize,
}

impl EndpointFile {
    /// `None` unless the file is there, and is a whole endpoint's of a known protocol.
    pub(super) fn open(name: &[u8]) -> io::Result<Option<Self>> {
        let Some(path) = names::path_of(name) else {
            return Ok(None);
        };
        let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
        let file = match File::options()
            .read(true)
            .write(true)
            .custom_flags(flags)
            .open(path)
        {
            Ok(file) => file,
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)
                ) =>
            {
                return Err(error);
            }
            Err(_) => return Ok(None),
        };
        let metadata = file.metadata()?;
        let mut header = [0; LONGEST_HEADER];
        if !metadata.is_file() || file.read_exact_at(&mut header, 0).is_err() {
            return Ok(None);
        }
        let Some(layout) = Layout::of_file(header[0]) else {
            return Ok(None);
        };
        let pid = field(&header, layout.pid);
        let owner = Owner {
            inode: metadata.ino(),
            pid,
            base_address: field(&header, layout.base_address),
        };
        let found = Self {
            file,
            layout,
            owner,
            header,
        };
        let is_whole = pid > 0
            && found.len() as u64 == metadata.len()
            && found.word(layout.name) < found.len();
        Ok(is_whole.then_some(found))
    }

    pub(super) fn word(&self, offset: usize) -> usize {
        field(&self.header, offset)
    }

    pub(super) fn len(&self) -> usize {
        self.word(self.layout.total_size)
    }

    /// How much of the file the provider uses. Before 2.5, the rest pads it to a power of two.
    pub(super) fn used_len(&self) -> usize {
        const NAMES: usize = 512;
        self.len().min(self.word(self.layout.name) + NAMES)
    }

    /// Whether the name that the provider wrote into the file is this one, which no foreign file's
    /// would be.
    pub(super) fn bears(&self, name: &[u8]) -> bool {
        let expected = [names::file_of(name), b"\0"].concat();
        let mut written = vec![0; expected.len()];
        self.file
            .read_exact_at(&mut written, self.word(self.layout.name) as u64)
            .is_ok()
            && written == expected
    }

    pub(super) fn is_abandoned(&self) -> bool {
        !is_locked(&self.file) && !self.owner.has_file_mapped()
    }

    /// Makes the queue of an endpoint that has gone look full. Its peers' small sends, which would
    /// seem to succeed, then wait for its successor.
    pub(super) fn refuse_commands(&self) {
        let (offset, value) = refusal(self.layout, self.word(self.layout.commands));
        let _ = self.file.write_all_at(&value.to_ne_bytes(), offset as u64);
    }

    /// Has the endpoint greet again from `slot`, whose greeting will get no answer.
    pub(super) fn forget_greeting(&self, slot: usize) {
        let offset = self.word(self.layout.peer_data)
            + slot * self.layout.peer_data_size
            + self.layout.has_greeted;
        let _ = self.file.write_all_at(&[0], offset as u64);
    }
}

/// The offset of a word in a file whose queue is at `commands`, and the value that makes that queue
/// full for good.
pub(super) fn refusal(layout: &Layout, commands: usize) -> (usize, u64) {
    const FREE_COMMANDS: usize = 48;
    const FAR_AHEAD: u64 = 1 << 62;
    match layout.protocol {
        Protocol::V4 => (FREE_COMMANDS, 0),
        _ => (commands, FAR_AHEAD),
    }
}

impl Owner {
    /// Whether the endpoint has closed, or its process has ended. In doubt, it has not.
    pub(super) fn has_ended(self, name: &[u8]) -> bool {
        match EndpointFile::open(name) {
            Ok(Some(found)) if found.owner == self => found.is_abandoned(),
            Ok(_) => !self.has_file_mapped(),
            Err(_) => false,
        }
    }

    /// Unlike the mere id, this is not fooled by a zombie, or by another process that has the id
    /// now.
    fn has_file_mapped(self) -> bool {
        let Ok(maps) = fs::read(format!("/proc/{}/maps", self.pid)) else {
            return kill(Pid::from_raw(self.pid), None) != Err(Errno::ESRCH);
        };
        let start = format!("{:08x}-", self.base_address);
        let inode = self.inode.to_string();
        let is_ours =
            |line: &str| line.starts_with(&start) && line.split(' ').nth(4) == Some(&inode);
        String::from_utf8_lossy(&maps).lines().any(is_ours)
    }
}

/// Says that the endpoint is open, also to other pid namespaces, until `file` is neither open nor
/// mapped.
pub(super) fn lock(file: &File) {
    let _ = fcntl(file, FcntlArg::F_OFD_SETLK(&first_byte(libc::F_RDLCK)));
}

pub(super) fn is_locked(file: &File) -> bool {
    let mut lock = first_byte(libc::F_WRLCK);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && i32::from(lock.l_type) != libc::F_UNLCK
}

fn field<T: bytemuck::Pod>(header: &[u8], offset: usize) -> T {
    bytemuck::pod_read_unaligned(&header[offset..][..size_of::<T>()])
}

fn first_byte(kind: i32) -> libc::flock {
    libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: 0,
        l_len: 1,
        l_pid: 0,
    }
}
