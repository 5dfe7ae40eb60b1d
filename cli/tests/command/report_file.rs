//! What `usmpool report` does to the file that `-o` names.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use usmpool_test_support::run_to_end;

use crate::{fails, succeeds, usmpool};

const TRACE: &str = "op,id,size\na,1,8\n";
/// How a page of version 0.1.0 starts.
const EARLIER_PAGE: &str = r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>usmpool report</title>
"#;

/// A working folder that holds the trace `a.csv`.
struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for (name, text) in [("a.csv", TRACE)].iter().chain(files) {
            fs::write(folder.path(name), text).unwrap();
        }
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn has_page(&self, name: &str) -> bool {
        self.text(name).trim_end().ends_with("</html>")
    }

    fn report(&self, input: &str, output: &str) -> Command {
        let mut command = usmpool(&["report", input, "-o", output]);
        command.current_dir(&self.0).stdin(File::open(self.path("a.csv")).unwrap());
        command
    }
}

#[test]
fn a_file_that_is_no_report_is_refused() {
    let other_page = "<!doctype html>\n<title>results</title>\n";
    let folder = Folder::with(&[("b.csv", TRACE), ("other.html", other_page)]);
    fs::hard_link(folder.path("a.csv"), folder.path("hard")).unwrap();
    symlink("a.csv", folder.path("soft")).unwrap();
    for output in ["a.csv", "b.csv", "hard", "soft", "other.html", "/dev/stdin", "."] {
        // A trace that is missing shows that the refusal comes before any work.
        for input in ["a.csv", "-", "missing.csv"] {
            let message = fails(&mut folder.report(input, output), 1);
            assert!(message.contains(output) && message.contains("not a report"), "{message}");
        }
    }
    let texts = ["a.csv", "b.csv", "other.html"].map(|name| folder.text(name));
    assert_eq!(texts, [TRACE, TRACE, other_page]);
}

#[test]
fn a_report_or_an_empty_file_is_replaced_and_keeps_its_permissions() {
    let folder = Folder::with(&[("earlier.html", EARLIER_PAGE), ("empty.html", "")]);
    let mode = |name| fs::metadata(folder.path(name)).unwrap().permissions().mode() & 0o777;
    fs::hard_link(folder.path("earlier.html"), folder.path("backup")).unwrap();
    fs::set_permissions(folder.path("earlier.html"), Permissions::from_mode(0o640)).unwrap();
    for output in ["earlier.html", "empty.html", "new.html", "new.html"] {
        succeeds(&mut folder.report("a.csv", output));
        assert!(folder.has_page(output), "{output}");
    }
    assert_eq!((mode("earlier.html"), mode("new.html")), (0o640, mode("a.csv")));
    assert_eq!(folder.text("backup"), EARLIER_PAGE);
}

#[test]
fn links_are_followed_and_pipes_are_written_to() {
    let folder = Folder::with(&[]);
    fs::create_dir(folder.path("site")).unwrap();
    symlink("site/latest", folder.path("link")).unwrap();
    symlink("page.html", folder.path("site/latest")).unwrap();
    for _ in 0..2 {
        succeeds(&mut folder.report("a.csv", "link"));
        assert!(folder.path("link").is_symlink() && folder.has_page("site/page.html"));
    }
    assert!(succeeds(&mut folder.report("a.csv", "/dev/stdout")).contains("</html>"));
    let redirected = File::create(folder.path("out.html")).unwrap();
    assert!(run_to_end(folder.report("a.csv", "/dev/stdout").stdout(redirected)).status.success());
    assert!(folder.text("out.html").starts_with("<!doctype") && folder.has_page("out.html"));
    let unnamed = tempfile::tempfile_in(&folder.0).unwrap();
    succeeds(folder.report("a.csv", "/dev/stdin").stdin(unnamed.try_clone().unwrap()));
    assert!(std::io::read_to_string(unnamed).unwrap().contains("</html>"));
}

#[test]
fn a_write_that_fails_leaves_the_earlier_page_and_nothing_else() {
    let folder = Folder::with(&[("page.html", EARLIER_PAGE)]);
    for output in ["page.html", "new.html"] {
        let mut command = folder.report("a.csv", output);
        let limit = libc::rlimit { rlim_cur: 4096, rlim_max: 4096 };
        // SAFETY: `setrlimit` may be called after a fork, and only reads the limit.
        unsafe {
            command.pre_exec(move || match libc::setrlimit(libc::RLIMIT_FSIZE, &raw const limit) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            })
        };
        assert!(fails(&mut command, 1).contains("cannot write"));
    }
    assert_eq!(folder.text("page.html"), EARLIER_PAGE);
    assert_eq!(fs::read_dir(&folder.0).unwrap().count(), 2);
}
