//! System V shared memory: the one kind that outlives its process and whose size nobody can change.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::LazyLock;
use std::{fs, io, ptr};

/// Whether the kernel removes every area with its last user.
static ALL_ARE_REMOVED: LazyLock<bool> = LazyLock::new(|| {
    fs::read_to_string("/proc/sys/kernel/shm_rmid_forced").is_ok_and(|it| it.trim() == "1")
});

/// The kernel's name for an area, within one IPC namespace.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct AreaId(pub(crate) c_int);

#[derive(Debug, Clone, Copy)]
pub(crate) enum Access {
    Read,
    Write,
}

#[derive(Debug)]
pub(crate) struct Status {
    pub(crate) bytes: usize,
    pub(crate) owner: u32,
    /// Whether it will go when its last user does.
    pub(crate) is_removed: bool,
}

impl AreaId {
    /// Makes an area of zeros that only this user may attach. The key must be unused.
    pub(crate) fn create(key: u32, bytes: usize) -> io::Result<Self> {
        let flags = libc::IPC_CREAT | libc::IPC_EXCL | 0o600;
        // SAFETY: it takes no pointer.
        check(unsafe { libc::shmget(key.cast_signed(), bytes, flags) }).map(Self)
    }

    /// This user's areas that every process has let go of, each with its key.
    pub(crate) fn deserted() -> Vec<(u32, Self)> {
        let user = rustix::process::geteuid().as_raw();
        let parse = |line: &str| {
            let fields = Vec::from_iter(line.split_ascii_whitespace());
            let [key, id, _, _, _, _, users, owner, _, _, _, attached_at, ..] = fields[..] else {
                return None;
            };
            let (key, id) = (key.parse::<i32>().ok()?, id.parse().ok()?);
            // One that was never attached is about to be, by its maker.
            (users == "0" && attached_at != "0" && owner.parse() == Ok(user))
                .then_some((key.cast_unsigned(), Self(id)))
        };
        let table = fs::read_to_string("/proc/sysvipc/shm").unwrap_or_default();
        table.lines().filter_map(parse).collect()
    }

    pub(crate) fn status(self) -> io::Result<Status> {
        const SHM_DEST: u32 = 0o1000;
        let mut status = MaybeUninit::<libc::shmid_ds>::zeroed();
        // SAFETY: there is room for what the call writes, and zeros are valid for any that it skips.
        let status = unsafe {
            check(libc::shmctl(self.0, libc::IPC_STAT, status.as_mut_ptr()))?;
            status.assume_init()
        };
        Ok(Status {
            bytes: status.shm_segsz,
            owner: status.shm_perm.uid,
            is_removed: status.shm_perm.mode as u32 & SHM_DEST != 0 || *ALL_ARE_REMOVED,
        })
    }

    pub(crate) fn attach(self, access: Access) -> io::Result<Attachment> {
        let flags = match access {
            Access::Read => libc::SHM_RDONLY,
            Access::Write => 0,
        };
        // SAFETY: the kernel picks the address, so nothing is mapped over.
        let start = unsafe { libc::shmat(self.0, ptr::null(), flags) };
        match start.addr() {
            usize::MAX => Err(io::Error::last_os_error()),
            _ => Ok(Attachment(start)),
        }
    }

    /// Has it go when its last user does. If that fails, it has gone already.
    pub(crate) fn remove(self) {
        // SAFETY: this command takes no buffer.
        unsafe { libc::shmctl(self.0, libc::IPC_RMID, ptr::null_mut()) };
    }
}

/// An area in this process's address space.
#[derive(Debug)]
pub(crate) struct Attachment(*mut c_void);

impl Attachment {
    pub(crate) fn start(&self) -> *const c_void {
        self.0
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: `shmat` gave the address, and nothing borrows from this value any longer.
        unsafe { libc::shmdt(self.0) };
    }
}

fn check(result: c_int) -> io::Result<c_int> {
    match result {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(result),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_area_is_deserted_only_after_its_maker_has_had_it() {
        let id = AreaId::create(libc::IPC_PRIVATE.cast_unsigned(), 1).unwrap();
        let is_deserted = || AreaId::deserted().contains(&(0, id));
        let when_new = is_deserted();
        let when_attached = id.attach(Access::Write).map(|_held| is_deserted());
        let seen = (when_new, when_attached.ok(), is_deserted());
        id.remove();
        assert_eq!(seen, (false, Some(false), true));
    }
}
