//! Driving a page in headless Chromium, over the DevTools protocol on a pair of pipes.

use std::{
    io::{BufRead, BufReader, Write},
    path::Path,
    process::{Child, Command, Stdio},
    sync::mpsc::{Receiver, channel},
    time::{Duration, Instant},
};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(90);
/// What Chromium answers to a question that comes while a link replaces the page.
const BETWEEN_PAGES: [&str; 3] = [
    "Inspected target navigated or closed",
    "Execution context was destroyed.",
    "Cannot find default execution context",
];

/// One tab. No name resolves in it, so it reaches files and 127.0.0.1 only.
pub(crate) struct Browser {
    process: Child,
    messages: Receiver<Value>,
    session: Option<Value>,
    calls: u64,
    /// Uncaught exceptions, dialogs, and what the browser itself logged as an error, such as a breach of the CSP.
    pub(crate) complaints: Vec<String>,
    /// Each URL that the tab has asked for.
    pub(crate) requests: Vec<String>,
    profile: TempDir,
}

impl Browser {
    pub(crate) fn start() -> Self {
        let profile = tempfile::tempdir().unwrap();
        // Chromium reads the protocol from descriptor 3 and answers on 4. Its sandbox does not start as root.
        let mut process = Command::new("sh")
            .args(["-c", r#"exec chromium "$@" 3<&0 4>&1 </dev/null >"$HOME/log" 2>&1"#, "sh"])
            .args(["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--remote-debugging-pipe"])
            .args(["--no-first-run", "--disable-background-networking", "--disable-component-update"])
            .args(["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"])
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .envs([("HOME", profile.path()), ("TMPDIR", profile.path())])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (output, (sender, messages)) = (BufReader::new(process.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            output
                .split(0)
                .map_while(Result::ok)
                .try_for_each(|bytes| sender.send(serde_json::from_slice(&bytes).unwrap()))
        });
        let (complaints, requests) = Default::default();
        let mut browser = Self { process, messages, session: None, calls: 0, complaints, requests, profile };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}))["targetId"].take();
        let attached = browser.call("Target.attachToTarget", json!({"targetId": tab, "flatten": true}));
        browser.session = Some(attached["sessionId"].clone());
        for domain in ["Page", "Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.resize(1100, 800);
        browser
    }

    fn send(&mut self, method: &str, parameters: Value) {
        self.calls += 1;
        let mut message = json!({"id": self.calls, "method": method, "params": parameters});
        if let Some(session) = &self.session {
            message["sessionId"] = session.clone();
        }
        // A browser that is gone is reported, with its log, where the answer is awaited.
        let _ = self.process.stdin.as_mut().unwrap().write_all(format!("{message}\0").as_bytes());
    }

    /// Any method of the protocol.
    pub(crate) fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.try_call(method, parameters).unwrap_or_else(|error| panic!("{method}: {error}"))
    }

    fn try_call(&mut self, method: &str, parameters: Value) -> Result<Value, Value> {
        self.send(method, parameters);
        let id = self.calls;
        loop {
            let mut message = self.messages.recv_timeout(PATIENCE).unwrap_or_else(|cause| {
                let log = std::fs::read_to_string(self.profile.path().join("log")).unwrap_or_default();
                panic!("Chromium did not answer {method}: {cause}\n{log}")
            });
            if message["id"] == id {
                let error = message["error"].take();
                return if error.is_null() { Ok(message["result"].take()) } else { Err(error) };
            }
            let event = &message["params"];
            match message["method"].as_str().unwrap_or_default() {
                "Network.requestWillBeSent" => self.requests.push(event["request"]["url"].as_str().unwrap().into()),
                "Runtime.exceptionThrown" => self.complaints.push(event["exceptionDetails"].to_string()),
                "Log.entryAdded" if event["entry"]["level"] == "error" => {
                    self.complaints.push(event["entry"].to_string())
                }
                "Page.javascriptDialogOpening" => {
                    self.complaints.push(format!("a dialog: {}", event["message"]));
                    self.send("Page.handleJavaScriptDialog", json!({"accept": false}));
                }
                _ => {}
            }
        }
    }

    pub(crate) fn resize(&mut self, width: u32, height: u32) {
        let size = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", size);
    }

    /// Returns when the page has loaded.
    pub(crate) fn open(&mut self, url: &str) {
        let opened = self.call("Page.navigate", json!({ "url": url }));
        assert!(opened["errorText"].is_null(), "{url}: {opened}");
        self.wait_until("document.readyState == 'complete'");
    }

    /// The value of a JavaScript expression, as JSON.
    pub(crate) fn evaluate(&mut self, expression: &str) -> Value {
        self.try_evaluate(expression).unwrap_or_else(|error| panic!("{expression}: {error}"))
    }

    fn try_evaluate(&mut self, expression: &str) -> Result<Value, Value> {
        let parameters = json!({"expression": expression, "returnByValue": true, "awaitPromise": true});
        let mut answer = self.try_call("Runtime.evaluate", parameters)?;
        assert!(answer["exceptionDetails"].is_null(), "{expression}: {answer}");
        Ok(answer["result"]["value"].take())
    }

    pub(crate) fn wait_until(&mut self, condition: &str) {
        let begun = Instant::now();
        loop {
            match self.try_evaluate(&format!("Boolean({condition})")) {
                Ok(Value::Bool(true)) => return,
                Ok(_) => {}
                Err(error) => assert!(BETWEEN_PAGES.iter().any(|it| error["message"] == *it), "{condition}: {error}"),
            }
            assert!(
                begun.elapsed() < PATIENCE,
                "never true: {condition}\n{}\n{:?}",
                self.text("body"),
                self.complaints
            );
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// What a reader sees in the first element that matches, or nothing.
    pub(crate) fn text(&mut self, selector: &str) -> String {
        self.evaluate(&format!("{}?.innerText ?? ''", first(selector))).as_str().unwrap().to_owned()
    }

    pub(crate) fn wait_for_text(&mut self, selector: &str, text: &str) {
        self.wait_until(&format!("{}?.innerText.includes({})", first(selector), json!(text)));
    }

    /// Clicks with the mouse, once the element is there, enabled and not covered.
    pub(crate) fn click(&mut self, selector: &str) {
        self.wait_until(&format!(
            "(element => {{
                if (!element || element.disabled) return false;
                element.scrollIntoView({{block: 'center'}});
                const box = element.getBoundingClientRect();
                globalThis.aim = {{x: box.x + box.width / 2, y: box.y + box.height / 2}};
                return element.contains(document.elementFromPoint(aim.x, aim.y));
            }})({})",
            first(selector)
        ));
        let aim = self.evaluate("aim");
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({"type": kind, "x": aim["x"], "y": aim["y"], "button": "left", "clickCount": 1});
            self.call("Input.dispatchMouseEvent", event);
        }
    }

    pub(crate) fn type_into(&mut self, selector: &str, text: &str) {
        self.click(selector);
        self.call("Input.insertText", json!({ "text": text }));
    }

    /// Writes `NAME.png` into the folder that `PERSISTING_SCREENSHOTS` names, if it is set.
    pub(crate) fn screenshot(&mut self, name: &str) {
        let Some(folder) = std::env::var_os("PERSISTING_SCREENSHOTS") else { return };
        let taken = self.call("Page.captureScreenshot", json!({"captureBeyondViewport": true}));
        let image = BASE64_STANDARD.decode(taken["data"].as_str().unwrap()).unwrap();
        std::fs::write(Path::new(&folder).join(format!("{name}.png")), image).unwrap();
    }
}

fn first(selector: &str) -> String {
    format!("document.querySelector({})", json!(selector))
}

impl Drop for Browser {
    /// Chromium takes its other processes with it when its pipe closes, which a kill would not do.
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        let begun = Instant::now();
        while matches!(self.process.try_wait(), Ok(None)) && begun.elapsed() < Duration::from_secs(10) {
            std::thread::sleep(Duration::from_millis(20));
        }
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
