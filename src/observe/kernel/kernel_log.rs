//! The kernel's log, line by line.
//!
//! A container can open /dev/kmsg only if it is privileged. The syslog call gives it the same lines for CAP_SYSLOG
//! alone, but all of them each time.

use std::{
    fs::File,
    io::{self, Read},
    os::unix::fs::OpenOptionsExt,
};

use anyhow::{Context, Result, ensure};

const SYSLOG_READ_ALL: i32 = 3;
const SYSLOG_SIZE: i32 = 10;
/// Programs can write to the log too, but never with the kernel's facility, whose priorities are below this.
const FIRST_USER_PRIORITY: u64 = 8;

pub enum KernelLog {
    Device(File),
    Syslog { last_line: String },
}

pub struct Line {
    pub microseconds: u64,
    pub message: String,
}

impl Line {
    fn of_kernel(priority: &str, microseconds: u64, message: &str) -> Option<Self> {
        (priority.parse::<u64>().ok()? < FIRST_USER_PRIORITY)
            .then(|| Self { microseconds, message: message.to_owned() })
    }

    /// `priority,sequence,microseconds,flags;message`
    fn from_device(record: &str) -> Option<Self> {
        let (prefix, message) = record.lines().next()?.split_once(';')?;
        let mut fields = prefix.split(',');
        Self::of_kernel(fields.next()?, fields.nth(1)?.parse().ok()?, message)
    }

    /// `<priority>[seconds.microseconds] message`. Some kernels add `[caller]` before the space.
    fn from_syslog(line: &str) -> Option<Self> {
        let (priority, rest) = line.strip_prefix('<')?.split_once(">[")?;
        let (time, _) = rest.split_once(']')?;
        Self::of_kernel(priority, time.trim().replace('.', "").parse().ok()?, rest.split_once("] ")?.1)
    }
}

#[allow(unsafe_code)]
fn syslog(action: i32, buffer: &mut [u8]) -> io::Result<usize> {
    // SAFETY: the kernel writes no more than the length that it is given.
    let length = unsafe { libc::klogctl(action, buffer.as_mut_ptr().cast(), buffer.len() as i32) };
    usize::try_from(length).map_err(|_| io::Error::last_os_error())
}

fn whole_syslog() -> io::Result<String> {
    // The size leaves out each line's prefix.
    let mut buffer = vec![0; syslog(SYSLOG_SIZE, &mut [])?.min(16 << 20) * 2];
    let length = syslog(SYSLOG_READ_ALL, &mut buffer)?;
    Ok(String::from_utf8_lossy(&buffer[..length]).into_owned())
}

impl KernelLog {
    pub fn open() -> Result<Self> {
        if let Ok(file) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg") {
            return Ok(Self::Device(file));
        }
        let log = whole_syslog().context("/dev/kmsg cannot be read, and the syslog call takes CAP_SYSLOG")?;
        ensure!(
            log.lines().all(|line| line.contains(">[")),
            "/dev/kmsg cannot be read, and the syslog call gives no times without printk.time=1"
        );
        Ok(Self::Syslog { last_line: String::new() })
    }

    /// The kernel's own lines since the last call; at first, all that the log still holds.
    pub fn read(&mut self) -> Vec<Line> {
        match self {
            Self::Device(file) => {
                let (mut lines, mut record) = (Vec::new(), [0; 8192]);
                loop {
                    match file.read(&mut record) {
                        Ok(length @ 1..) => {
                            lines.extend(Line::from_device(&String::from_utf8_lossy(&record[..length])))
                        }
                        // Records were overwritten before they were read. The next read goes on after them.
                        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                        _ => return lines,
                    }
                }
            }
            Self::Syslog { last_line } => {
                let log = whole_syslog().unwrap_or_default();
                let newest_first = Vec::from_iter(log.lines().rev().take_while(|line| line != last_line));
                newest_first.first().into_iter().for_each(|line| (*line).clone_into(last_line));
                newest_first.into_iter().rev().filter_map(Line::from_syslog).collect()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_give_the_kernels_lines_and_no_programs() {
        let row = "[    812]    26   812";
        for line in [
            Line::from_device(&format!("3,70,5000042,-;{row}\n")),
            Line::from_syslog(&format!("<3>[    5.000042] {row}")),
            Line::from_syslog(&format!("<3>[    5.000042][  T812] {row}")),
        ] {
            assert_eq!(line.map(|line| (line.microseconds, line.message)), Some((5_000_042, row.to_owned())));
        }
        assert!(Line::from_device("12,70,5000042,-;forged\n").is_none());
        assert!(Line::from_syslog("<12>[    5.000042] forged").is_none());
    }
}
