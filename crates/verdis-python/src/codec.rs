//! Python values to RESP and back, as redis-py does it with hiredis.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyInt, PyList, PySet, PyString, PyTuple};
use verdis::internal::SessionError;
use verdis::redis::Value;

use crate::invalid;

const MAX_DEPTH: usize = 256;

#[pyclass(frozen, module = "verdis._core")]
pub struct Codec {
    /// redis-py's encoder, for all that has no shortcut here.
    encode: Py<PyAny>,
    /// The encoder is redis-py's own, with UTF-8.
    is_plain: bool,
    /// The encoding and the error handler, if replies are decoded.
    decoding: Option<(String, String)>,
    make_error: Py<PyAny>,
    /// Before 5.1, redis-py's parser made the sets, and not its callbacks.
    makes_sets: bool,
}

#[pymethods]
impl Codec {
    #[new]
    fn new(
        encode: Py<PyAny>,
        is_plain: bool,
        decoding: Option<(String, String)>,
        make_error: Py<PyAny>,
        makes_sets: bool,
    ) -> Self {
        Self { encode, is_plain, decoding, make_error, makes_sets }
    }

    fn pack<'py>(&self, commands: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
        let mut wire = Vec::with_capacity(256);
        for command in commands.try_iter()? {
            let command = command?;
            match command.cast::<PyTuple>() {
                Ok(arguments) => self.pack_one(arguments, &mut wire)?,
                Err(_) => {
                    let arguments = command.try_iter()?.collect::<PyResult<Vec<_>>>()?;
                    self.pack_one(&PyTuple::new(command.py(), arguments)?, &mut wire)?;
                }
            }
        }
        Ok(PyBytes::new(commands.py(), &wire))
    }

    #[pyo3(name = "parse")]
    fn parse_frame<'py>(
        &self,
        py: Python<'py>,
        mut frame: &[u8],
        is_raw: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        self.parse(py, &mut frame, is_raw, 0)
    }
}

impl Codec {
    fn pack_one(&self, arguments: &Bound<'_, PyTuple>, wire: &mut Vec<u8>) -> PyResult<()> {
        let name = arguments.get_item(0)?;
        let name = match name.cast::<PyString>() {
            Ok(text) => text.to_str()?.as_bytes(),
            Err(_) => name.cast::<PyBytes>()?.as_bytes(),
        };
        // redis-py writes a subcommand into the name, as in "CONFIG GET".
        let words = name.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        header(wire, b'*', words.clone().count() + arguments.len() - 1);
        words.for_each(|word| string(wire, word));
        for argument in arguments.iter_borrowed().skip(1) {
            if let Ok(bytes) = argument.cast_exact::<PyBytes>() {
                string(wire, bytes.as_bytes());
            } else if self.is_plain
                && let Ok(text) = argument.cast_exact::<PyString>()
                && let Ok(text) = text.to_str()
            {
                string(wire, text.as_bytes());
            } else if argument.is_exact_instance_of::<PyInt>()
                && let Ok(number) = argument.extract::<i64>()
            {
                string(wire, itoa::Buffer::new().format(number).as_bytes());
            } else {
                let py = arguments.py();
                let encoded = self.encode.bind(py).call1((argument,))?;
                let bytes = py.get_type::<PyBytes>().call1((encoded,))?;
                string(wire, bytes.cast::<PyBytes>()?.as_bytes());
            }
        }
        Ok(())
    }

    /// Takes the first frame off `rest`.
    pub fn parse<'py>(
        &self,
        py: Python<'py>,
        rest: &mut &[u8],
        is_raw: bool,
        depth: usize,
    ) -> PyResult<Bound<'py, PyAny>> {
        let end = rest.iter().position(|&byte| byte == b'\r').filter(|_| depth < MAX_DEPTH);
        let (&kind, line) = take(rest, end)?.split_first().ok_or_else(malformed)?;
        let text = || str::from_utf8(line).map_err(|_| malformed());
        let len = || text().map(|digits| digits.parse::<usize>().ok());
        let next = |rest: &mut &[u8]| self.parse(py, rest, is_raw, depth + 1);
        match kind {
            b'_' | b'$' | b'*' if kind == b'_' || line == b"-1" => Ok(py.None().into_bound(py)),
            b'+' => self.text(py, line, is_raw),
            b'$' => self.text(py, take(rest, len()?)?, is_raw),
            b'=' => self.text(py, take(rest, len()?)?.get(4..).unwrap_or_default(), is_raw),
            b'-' | b'!' => {
                let line = if kind == b'!' { take(rest, len()?)? } else { line };
                let verdict = SessionError::of(line).map(|error| match error {
                    SessionError::Unknown => "unknown",
                    SessionError::NotRun => "not_run",
                    SessionError::ReplyNotKept => "ran",
                    SessionError::ReplyLost => "lost",
                });
                self.make_error.bind(py).call1((String::from_utf8_lossy(line), verdict))
            }
            b':' | b'(' => match text()?.parse::<i64>() {
                Ok(number) => number.into_bound_py_any(py),
                Err(_) => py.get_type::<PyInt>().call1((text()?,)),
            },
            b',' => text()?.parse::<f64>().map_err(|_| malformed())?.into_bound_py_any(py),
            b'#' => (line == b"t").into_bound_py_any(py),
            b'*' | b'~' | b'>' => {
                let items = (0..len()?.ok_or_else(malformed)?).map(|_| next(rest));
                let items = items.collect::<PyResult<Vec<_>>>()?;
                match (kind == b'~' && self.makes_sets).then(|| PySet::new(py, &items)) {
                    Some(Ok(set)) => Ok(set.into_any()),
                    _ => Ok(PyList::new(py, items)?.into_any()),
                }
            }
            b'%' | b'|' => {
                let map = PyDict::new(py);
                for _ in 0..len()?.ok_or_else(malformed)? {
                    map.set_item(next(rest)?, next(rest)?)?;
                }
                // Attributes only annotate the reply after them.
                if kind == b'|' { next(rest) } else { Ok(map.into_any()) }
            }
            _ => Err(malformed()),
        }
    }

    pub fn text<'py>(
        &self,
        py: Python<'py>,
        bytes: &[u8],
        is_raw: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let Some((encoding, errors)) = self.decoding.as_ref().filter(|_| !is_raw) else {
            return Ok(PyBytes::new(py, bytes).into_any());
        };
        match str::from_utf8(bytes) {
            Ok(text) if self.is_plain => Ok(PyString::new(py, text).into_any()),
            _ => PyBytes::new(py, bytes).call_method1("decode", (encoding, errors)),
        }
    }

    /// A key or field name as the server has it.
    pub fn encoded(&self, value: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
        self.encode.bind(value.py()).call1((value,))?.extract()
    }
}

/// Takes `len` bytes and the line end after them.
fn take<'a>(rest: &mut &'a [u8], len: Option<usize>) -> PyResult<&'a [u8]> {
    let (taken, after) = len.and_then(|len| rest.split_at_checked(len)).ok_or_else(malformed)?;
    *rest = after.get(2..).ok_or_else(malformed)?;
    Ok(taken)
}

fn malformed() -> PyErr {
    invalid("the reply is malformed or nested too deeply")
}

fn header(wire: &mut Vec<u8>, kind: u8, len: usize) {
    wire.push(kind);
    wire.extend_from_slice(itoa::Buffer::new().format(len).as_bytes());
    wire.extend_from_slice(b"\r\n");
}

fn string(wire: &mut Vec<u8>, bytes: &[u8]) {
    header(wire, b'$', bytes.len());
    wire.extend_from_slice(bytes);
    wire.extend_from_slice(b"\r\n");
}

/// Writes a value of redis-rs as a frame, so that every reply reaches Python through one parser.
pub fn unparse(value: &Value, wire: &mut Vec<u8>) {
    let mut line = |text: String| wire.extend_from_slice(format!("{text}\r\n").as_bytes());
    match value {
        Value::Int(number) => line(format!(":{number}")),
        Value::Double(number) => line(format!(",{number}")),
        Value::Boolean(is_true) => line(if *is_true { "#t" } else { "#f" }.to_owned()),
        Value::Okay => line("+OK".to_owned()),
        Value::ServerError(error) => {
            line(format!("-{} {}", error.code(), error.details().unwrap_or_default()))
        }
        Value::BulkString(bytes) => string(wire, bytes),
        Value::SimpleString(text) | Value::VerbatimString { text, .. } => {
            string(wire, text.as_bytes())
        }
        Value::Attribute { data, .. } => unparse(data, wire),
        Value::Array(items) | Value::Set(items) => {
            header(wire, if matches!(value, Value::Set(_)) { b'~' } else { b'*' }, items.len());
            items.iter().for_each(|item| unparse(item, wire));
        }
        Value::Map(pairs) => {
            header(wire, b'%', pairs.len());
            pairs.iter().flat_map(|(key, value)| [key, value]).for_each(|item| unparse(item, wire));
        }
        Value::Nil => line("_".to_owned()),
        _ => line("-ERR the reply has a type that a transaction cannot read".to_owned()),
    }
}
