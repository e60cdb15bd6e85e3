//! Chromium, driven through WebDriver with a real mouse and keyboard.

use std::{
    net::TcpListener,
    path::Path,
    process::{Command, Stdio},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;
use tempfile::TempDir;

use super::*;

pub const LAPTOP: (u64, u64) = (1366, 700);
pub const PHONE: (u64, u64) = (375, 630);
pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const ESCAPE: &str = "\u{e00c}";
pub const HOME: &str = "\u{e011}";
pub const RIGHT: &str = "\u{e014}";
pub const DOWN: &str = "\u{e015}";

pub struct Browser {
    session: String,
    _driver: Guard,
    _profile: TempDir,
}

fn request(method: &str, url: &str, body: &Value) -> Value {
    let mut curl = Command::new("curl");
    curl.args(["-s", "--noproxy", "*", "-X", method, "--data-binary", &body.to_string(), url]);
    let answer = serde_json::from_str::<Value>(&run(&mut curl)).unwrap()["value"].take();
    assert!(answer["error"].is_null(), "{url} {body}: {}", answer["message"]);
    answer
}

impl Browser {
    pub fn start() -> Self {
        let (port, profile) = (
            TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port(),
            tempfile::tempdir().unwrap(),
        );
        let driver =
            Guard::spawn(Command::new("chromedriver").arg(format!("--port={port}")).stdout(Stdio::null()));
        let url = format!("http://127.0.0.1:{port}");
        wait_for("the driver", || get(&format!("{url}/status"), None));
        let switches = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync";
        let mut switches = Vec::from_iter(switches.split(' ').map(str::to_owned));
        switches.push(format!("user-data-dir={}", profile.path().display()));
        // It has no sandbox for root.
        switches.extend(nix::unistd::geteuid().is_root().then(|| "no-sandbox".to_owned()));
        let wanted =
            json!({ "goog:chromeOptions": { "args": switches }, "goog:loggingPrefs": { "browser": "ALL" } });
        let session =
            request("POST", &format!("{url}/session"), &json!({ "capabilities": { "alwaysMatch": wanted } }));
        Self {
            session: format!("{url}/session/{}", session.text("sessionId")),
            _driver: driver,
            _profile: profile,
        }
    }

    fn post(&self, path: &str, body: Value) -> Value {
        request("POST", &format!("{}/{path}", self.session), &body)
    }

    pub fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.post("goog/cdp/execute", json!({ "cmd": command, "params": parameters }))
    }

    pub fn open(&self, page: &Path, (width, height): (u64, u64)) {
        let screen =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600 });
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
        self.post("url", json!({ "url": "about:blank" }));
        self.post("url", json!({ "url": format!("file://{}", page.display()) }));
    }

    /// The value of an expression, in which `one` and `shown` look elements up.
    pub fn evaluate(&self, expression: &str) -> Value {
        let script = format!(
            "const shown = (selector) => [...document.querySelectorAll(selector)].filter((element) => element.checkVisibility());
             const one = (selector) => shown(selector)[0];
             return {expression}"
        );
        self.post("execute/sync", json!({ "script": script, "args": [] }))
    }

    #[track_caller]
    pub fn assert(&self, condition: &str) {
        assert_eq!(self.evaluate(condition), true, "{condition}");
    }

    /// What can be read in each element that is shown.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        serde_json::from_value(
            self.evaluate(&format!("shown({}).map((element) => element.innerText)", json!(selector))),
        )
        .unwrap()
    }

    /// Clicks the first that is shown, at this share of its width.
    pub fn click_at(&self, selector: &str, share: f64) {
        let place = self.evaluate(&format!(
            "((element) => {{ element.scrollIntoView({{ block: 'center' }}); const box = element.getClientRects()[0];
              return {{ x: Math.round(box.left + {share} * box.width), y: Math.round(box.top + box.height / 2) }} }})(one({}))",
            json!(selector)
        ));
        let steps = json!([
            { "type": "pointerMove", "x": place["x"], "y": place["y"] },
            { "type": "pointerDown", "button": 0 },
            { "type": "pointerUp", "button": 0 },
        ]);
        self.post("actions", json!({ "actions": [{ "type": "pointer", "id": "mouse", "actions": steps }] }));
    }

    pub fn click(&self, selector: &str) {
        self.click_at(selector, 0.5);
    }

    pub fn press(&self, keys: &str) {
        let steps = keys
            .chars()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key })));
        self.post(
            "actions",
            json!({ "actions": [{ "type": "key", "id": "keyboard", "actions": Value::from_iter(steps) }] }),
        );
    }

    /// Presses Tab until such an element has the focus.
    pub fn tab_to(&self, selector: &str) {
        let has_focus =
            || self.evaluate(&format!("document.activeElement.matches({})", json!(selector))) == true;
        assert!((0..300).any(|_| (self.press(TAB), has_focus()).1), "Tab does not reach {selector}");
    }

    /// The errors on its console since the last call, such as a script that failed or was refused.
    pub fn errors(&self) -> Vec<Value> {
        self.post("se/log", json!({ "type": "browser" })).as_array().unwrap().clone()
    }

    /// Saves what a command of the developer tools makes, for people to look at.
    fn save(&self, command: &str, parameters: Value, name: &str) -> PathBuf {
        let path = cache().join("screenshots").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, STANDARD.decode(self.devtools(command, parameters).text("data")).unwrap()).unwrap();
        path
    }

    pub fn screenshot(&self, name: &str) {
        self.save("Page.captureScreenshot", json!({}), &format!("{name}.png"));
    }

    pub fn print_on_a4(&self, name: &str) -> PathBuf {
        self.save(
            "Page.printToPDF",
            json!({ "paperWidth": 8.27, "paperHeight": 11.69 }),
            &format!("{name}.pdf"),
        )
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Ending only the driver would leave the browser running.
        let _ = Command::new("curl").args(["-s", "--noproxy", "*", "-X", "DELETE", &self.session]).output();
    }
}
