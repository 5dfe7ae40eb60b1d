//! A config string is refused at a place in it, or gives a config that survives being printed.

#![no_main]

use usmpool::config::parse_size;
use usmpool::{Config, ConfigError, Defaults};

const BOTH: [Defaults; 2] = [Defaults::Tuned, Defaults::Ur];

fn check_error(text: &str, error: &ConfigError) {
    assert!(text.get(error.range()).is_some(), "{error:?}");
    assert!(error.to_string().contains('^'), "{error:?}");
    assert_ne!(error.suggestion().as_deref(), Some(text), "the suggestion changes nothing");
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    for defaults in BOTH {
        match Config::parse(&text, defaults) {
            Ok(config) => {
                let printed = config.to_string();
                for defaults in BOTH {
                    assert_eq!(Config::parse(&printed, defaults).as_ref(), Ok(&config));
                }
            }
            Err(error) => check_error(&text, &error),
        }
    }
    if let Err(error) = parse_size(&text) {
        check_error(&text, &error);
    }
});
