//! Undoes compression and UTF-16 and tells a pickle from text, all by a source's first bytes.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::bufread::MultiGzDecoder;
use lzma_rust2::XzReader;

use super::{TraceError, TraceErrorKind};

const BUFFER_BYTES: usize = 64 << 10;
/// `xz -9` needs 65 MiB.
const XZ_MEMORY_KIB: u32 = 256 << 10;

const XZ: &[u8] = b"\xfd7zXZ\0";
const GZIP: &[u8] = b"\x1f\x8b";

const OTHER_FORMATS: [(&[u8], &str); 11] = [
    (XZ, "compressed twice"),
    (GZIP, "compressed twice"),
    (b"PK\x03\x04", "a zip archive or a spreadsheet"),
    (b"\xd0\xcf\x11\xe0", "a spreadsheet"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"BZh", "compressed with bzip2"),
    (b"(dp0\n", "a pickle of protocol 0"),
    (b"}q\0", "a pickle of protocol 1"),
    (b"{\"", "JSON"),
    (b"\xff\xfe\0\0", "UTF-32 text"),
    (b"\0\0\xfe\xff", "UTF-32 text"),
];

pub(super) fn decompress<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let (start, source) = peek(source)?;
    Ok(if start.starts_with(XZ) {
        Box::new(XzReader::new_mem_limit(FullReads(buffered(source)), true, XZ_MEMORY_KIB))
    } else if start.starts_with(GZIP) {
        Box::new(MultiGzDecoder::new(buffered(source)))
    } else {
        Box::new(source)
    })
}

pub(super) type Text<'a> = BufReader<Box<dyn Read + 'a>>;

pub(super) enum Content<'a> {
    /// ASCII characters are single bytes in it.
    Text(Text<'a>),
    Pickle(Text<'a>),
}

pub(super) fn content<'a>(source: impl Read + 'a) -> Result<Content<'a>, TraceError> {
    let (start, source) = peek(source)?;
    if let Some((_, name)) = OTHER_FORMATS.iter().find(|(magic, _)| start.starts_with(magic)) {
        return Err(TraceErrorKind::UnsupportedFormat(name).in_whole());
    }
    Ok(Content::Text(buffered(match start[..] {
        [0x80, 2..=8, ..] => return Ok(Content::Pickle(buffered(Box::new(source)))),
        [0xff, 0xfe, ..] | [1..=127, 0, 1..=127, 0, ..] => {
            Box::new(Utf16::new(source, u16::from_le_bytes))
        }
        [0xfe, 0xff, ..] | [0, 1..=127, 0, 1..=127, ..] => {
            Box::new(Utf16::new(source, u16::from_be_bytes))
        }
        _ => Box::new(source),
    })))
}

fn buffered<R: Read>(source: R) -> BufReader<R> {
    BufReader::with_capacity(BUFFER_BYTES, source)
}

/// The first bytes, and a source that still has them.
fn peek(mut source: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    source.by_ref().take(XZ.len() as u64).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(source)))
}

/// Reads short only at the end. The xz decoder takes a short read between streams for damage.
struct FullReads<R>(R);

impl<R: Read> Read for FullReads<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.0.read(&mut buffer[filled..]) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }
}

/// Turns UTF-16 into UTF-8.
struct Utf16<R> {
    source: FullReads<R>,
    unit: fn([u8; 2]) -> u16,
    decoded: Cursor<String>,
    ends_in_half_a_unit: bool,
}

impl<R: Read> Utf16<R> {
    fn new(source: R, unit: fn([u8; 2]) -> u16) -> Self {
        let source = FullReads(source);
        Self { source, unit, decoded: Cursor::default(), ends_in_half_a_unit: false }
    }
}

impl<R: Read> Read for Utf16<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.decoded.fill_buf()?.is_empty() {
            let mut bytes = [0; 8192];
            let count = self.source.read(&mut bytes)?;
            let (pairs, rest) = bytes[..count].as_chunks();
            self.ends_in_half_a_unit |= !rest.is_empty();
            if pairs.is_empty() && self.ends_in_half_a_unit {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            // A surrogate pair that two reads divide is lost, but no field that is read holds one.
            let text = char::decode_utf16(pairs.iter().copied().map(self.unit))
                .map(|decoded| decoded.unwrap_or(char::REPLACEMENT_CHARACTER));
            self.decoded = Cursor::new(text.collect());
        }
        self.decoded.read(buffer)
    }
}
