//! The chart and the pods on the guest's node.

use serde_json::json;

use crate::*;

pub const IMAGE: &str = concat!("localhost/pgmemtrace:", env!("CARGO_PKG_VERSION"));

pub fn kubectl(arguments: &str) -> String {
    shell(&format!("kubectl {arguments}"))
}

/// Each look starts kubectl, which is costly here.
pub fn wait_long<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let began = std::time::Instant::now();
    let attempts =
        (0..).take_while(|_| began.elapsed().as_secs() < 240).map(|_| attempt().ok_or_else(|| pause(2000)));
    attempts.flatten().next().unwrap_or_else(|| panic!("gave up waiting for {what}"))
}

pub fn apply(object: &Value) {
    fs::write("/tmp/object.json", object.to_string()).unwrap();
    kubectl("apply --validate=false -f /tmp/object.json");
}

/// The DaemonSet's pod.
pub struct Chart;

impl Chart {
    pub fn install(values: &str) -> Self {
        only_in_a_guest();
        shell(&format!(
            r#"helm upgrade --install pgmemtrace "$PGMEMTRACE_CHART" -n pgmemtrace --create-namespace --disable-openapi-validation \
                 --set image.repository=localhost/pgmemtrace,metrics.enabled=true,{values}
               kubectl -n pgmemtrace rollout status daemonset/pgmemtrace --timeout 10m"#
        ));
        Self
    }

    pub fn run(&self, arguments: &str) -> String {
        kubectl(&format!("-n pgmemtrace exec daemonset/pgmemtrace -- pgmemtrace {arguments}"))
    }

    pub fn report(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("report --format json {arguments}"))).unwrap()
    }

    pub fn wait_for_log(&self, pod: &Pod, words: &str, count: usize) {
        let has_words = |line: &&str| line.contains(&format!("_{}_", pod.name)) && line.contains(words);
        wait_long(words, || {
            (kubectl("-n pgmemtrace logs daemonset/pgmemtrace").lines().filter(has_words).count() >= count)
                .then_some(())
        });
    }

    pub fn metrics(&self) -> String {
        let address = kubectl("-n pgmemtrace get pods -o jsonpath={.items[0].status.podIP}");
        get(&format!("http://{address}:9753/metrics"), None).unwrap()
    }
}

/// A pod in the namespace `default`, whose container `postgres` runs a cluster. Clients connect from the node.
pub struct Pod {
    pub name: &'static str,
    pub cluster: Cluster,
    pub object: Value,
}

impl Pod {
    /// Not yet started.
    pub fn new(name: &'static str, megabytes: u64, settings: &[&str]) -> Self {
        let cluster = Cluster::create(&Postgres::usual(), settings);
        let home = cluster.home.path();
        let object = json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name },
            "spec": {
                "nodeName": "node",
                "terminationGracePeriodSeconds": 8,
                "securityContext": { "runAsUser": NOBODY, "runAsGroup": NOBODY },
                "containers": [{
                    "name": "postgres",
                    "image": "localhost/busybox:1",
                    "command": [cluster.binary, "-D", cluster.data],
                    "resources": { "requests": { "memory": "16Mi" }, "limits": { "memory": format!("{megabytes}Mi") } },
                    "volumeMounts": [
                        { "name": "usr", "mountPath": "/usr", "readOnly": true },
                        { "name": "home", "mountPath": home },
                    ],
                }],
                "volumes": [{ "name": "usr", "hostPath": { "path": "/usr" } }, { "name": "home", "hostPath": { "path": home } }],
            },
        });
        Self { name, cluster, object }
    }

    pub fn container(&mut self) -> &mut Value {
        &mut self.object["spec"]["containers"][0]
    }

    /// As operators have it: the postmaster is the child of a manager, which ignores SIGTERM, beside another container.
    pub fn under_a_manager(mut self) -> Self {
        let command = self.container()["command"].as_array_mut().unwrap();
        command.splice(..0, ["/busybox", "sh", "-c", r#""$@" & wait"#, "manager"].map(Value::from));
        let exporter = json!({ "name": "exporter", "image": "localhost/busybox:1" });
        self.object["spec"]["containers"].as_array_mut().unwrap().insert(1, exporter);
        self
    }

    pub fn with_memory_volume(mut self) -> Self {
        self.container()["volumeMounts"]
            .as_array_mut()
            .unwrap()
            .push(json!({ "name": "shm", "mountPath": "/dev/shm" }));
        let volumes = self.object["spec"]["volumes"].as_array_mut().unwrap();
        volumes.push(json!({ "name": "shm", "emptyDir": { "medium": "Memory" } }));
        self
    }

    pub fn started(self) -> Self {
        apply(&self.object);
        self.wait_until_ready();
        self
    }

    pub fn wait_until_ready(&self) {
        wait_long(self.name, || {
            self.cluster.client("pg_isready").arg("-q").status().unwrap().success().then_some(())
        });
    }

    pub fn flag(&self) -> String {
        format!("--pod default/{}", self.name)
    }

    pub fn status(&self) -> Value {
        serde_json::from_str::<Value>(&kubectl(&format!("get pod {} -o json", self.name))).unwrap()["status"]
            .take()
    }

    /// What Kubernetes says of the container `postgres`.
    pub fn container_status(&self) -> Value {
        self.status()
            .list("containerStatuses")
            .iter()
            .find(|status| status["name"] == "postgres")
            .unwrap()
            .clone()
    }

    pub fn delete(&self) {
        kubectl(&format!("delete pod {} --ignore-not-found", self.name));
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        kubectl(&format!("delete pod {} --ignore-not-found --grace-period 1", self.name));
    }
}
