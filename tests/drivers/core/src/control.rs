//! The commands by which tests steer and inspect a driver.

use crate::machine::{Injection, matches};
use crate::{Driver, Kind, Machine};

/// Exports the control symbol of a [`Driver`] static:
///
/// ```c
/// bool simdrv_command(const char *line, void (*reply)(void *user, const char *text, size_t len),
///                     void *user);
/// ```
///
/// It runs a [command](Driver::command) and passes the answer to `reply`, or returns false.
#[macro_export]
macro_rules! export_control {
    ($driver:path) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn simdrv_command(
            line: *const ::std::ffi::c_char,
            reply: unsafe extern "C" fn(*mut ::std::ffi::c_void, *const u8, usize),
            user: *mut ::std::ffi::c_void,
        ) -> bool {
            // SAFETY: the caller passes a C string.
            let line = unsafe { ::std::ffi::CStr::from_ptr(line) }.to_string_lossy();
            // SAFETY: the caller passes a function that takes its own `user` and a text.
            $driver.command(&line).map(|it| unsafe { reply(user, it.as_ptr(), it.len()) }).is_some()
        }
    };
}

impl Driver {
    /// Runs a command and returns its answer, or `None` if it is not valid.
    ///
    /// | Command | Effect or answer |
    /// |---|---|
    /// | `set KEY N` | Changes a [setting](Machine::setting). |
    /// | `fail FUNCTIONS NTH TIMES CODE` | From the `NTH` next call on, `TIMES` calls fail. |
    /// | `stop-failing` | Drops those orders, and answers how many were not used up. |
    /// | `stall HANDLE`, `resume HANDLE` | Holds or lets go a queue, or `all`. |
    /// | `drain` | Runs all work that is not stalled. |
    /// | `lose DEVICE` | Loses a device. |
    /// | `shut-down` | Every later call fails, as during process exit. |
    /// | `calls FUNCTIONS` | The number of calls so far. |
    /// | `tally NAME` | A vendor's [counter](Machine::tally). |
    /// | `bytes KIND` | The outstanding `device`, `host`, `shared` or `reserved` bytes. |
    /// | `pending` | The number of unfinished jobs. |
    /// | `block ADDRESS` | `KIND DEVICE START LENGTH`, or nothing. |
    /// | `expect-violations` | Later violations do not fail the test. |
    /// | `violations` | Takes the violations so far, one a line. |
    ///
    /// `FUNCTIONS` is a list of names parted by `|`, each of which may end in `*`.
    pub fn command(&'static self, line: &str) -> Option<String> {
        let mut machine = self.lock();
        if line != "drain" {
            return machine.command(line);
        }
        let all = machine.scheduler.all_pending();
        machine.scheduler.want(all);
        machine.settle();
        Some(String::new())
    }
}

impl Machine {
    pub(crate) fn command(&mut self, line: &str) -> Option<String> {
        let words: Vec<&str> = line.split_whitespace().collect();
        match words[..] {
            ["set", key, value] => _ = self.settings.insert(key.to_owned(), value.parse().ok()?),
            ["fail", function, nth, times, code] => self.injections.push(Injection {
                function: function.to_owned(),
                countdown: nth.parse().ok()?,
                repeats: times.parse().ok().filter(|&times| times > 0)?,
                code: code.parse().ok()?,
            }),
            [verb @ ("stall" | "resume"), queue] => {
                let handle = if queue == "all" { None } else { Some(queue.parse().ok()?) };
                self.scheduler.stall(handle, verb == "stall").then_some(())?;
            }
            ["lose", device] => self.lose(device.parse().ok()?),
            ["shut-down"] => self.shut_down = true,
            ["expect-violations"] => self.violations_expected = true,
            _ => return self.answer(&words),
        }
        Some(String::new())
    }

    fn answer(&mut self, words: &[&str]) -> Option<String> {
        Some(match *words {
            ["stop-failing"] => self.injections.drain(..).count().to_string(),
            ["calls", functions] => {
                let counts = self.calls.iter().filter(|(name, _)| matches(functions, name));
                counts.map(|(_, count)| count).sum::<u64>().to_string()
            }
            ["tally", name] => self.tallies.get(name).unwrap_or(&0).to_string(),
            ["bytes", "device"] => self.memory.total(Kind::Device).to_string(),
            ["bytes", "host"] => self.memory.total(Kind::Host).to_string(),
            ["bytes", "shared"] => self.memory.total(Kind::Shared).to_string(),
            ["bytes", "reserved"] => self.memory.ranges.reserved_bytes().to_string(),
            ["pending"] => self.scheduler.all_pending().len().to_string(),
            ["block", address] => match self.memory.block_at(address.parse().ok()?) {
                Some(it) => {
                    format!("{:?} {} {} {}", it.kind, it.device, it.address, it.len).to_lowercase()
                }
                None => String::new(),
            },
            ["violations"] => std::mem::take(&mut self.violations).join("\n"),
            _ => return None,
        })
    }
}
