package nodeapi

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	authenticationv1 "k8s.io/api/authentication/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/cluster/certs/certstest"
	"deckhand/agent/internal/cluster/kube/kubetest"
	"deckhand/agent/internal/config/configtest"
	"deckhand/agent/internal/host/health"
)

// A rig is a server with one pod, ns/p, whose container c runs and whose
// container waits has not started. In its cluster the token "user:NAME" is that
// user's, and a user named VERB+SUBRESOURCE has that one right.
type rig struct {
	*Server
	Runtime // Calls that no test expects panic.
	t       *testing.T
	ca      *certstest.Authority
	dir     string
	reviews atomic.Int32
	down    atomic.Bool
}

func newRig(t *testing.T, fields string) *rig {
	r := &rig{t: t, ca: certstest.New(), dir: t.TempDir()}
	if err := os.WriteFile(filepath.Join(r.dir, "c"), []byte("2026-01-01T00:00:00Z stdout F hello\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	empty := http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})
	r.Server = New(Options{
		Config: configtest.New(t, fields, "--kubeconfig=unused"), Client: kubetest.Over(t, http.HandlerFunc(r.review)),
		Pods: r, Runtime: r, Why: empty, Health: new(health.Checks).Handler(), ClientCAs: func() *x509.CertPool { return r.ca.Pool() }, LogDir: r.dir,
		Metrics: map[string]http.Handler{"/stats/summary": empty, "/metrics": empty, "/metrics/resource": empty},
	})
	return r
}

func (r *rig) review(w http.ResponseWriter, request *http.Request) {
	r.reviews.Add(1)
	if r.down.Load() {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(http.StatusCreated)
	if strings.HasSuffix(request.URL.Path, "/tokenreviews") {
		var review authenticationv1.TokenReview
		_ = json.NewDecoder(request.Body).Decode(&review)
		review.Status.User.Username, review.Status.Authenticated = strings.CutPrefix(review.Spec.Token, "user:")
		_ = json.NewEncoder(w).Encode(review)
		return
	}
	var review authorizationv1.SubjectAccessReview
	_ = json.NewDecoder(request.Body).Decode(&review)
	asked := review.Spec.ResourceAttributes
	review.Status.Allowed = asked.Resource == "nodes" && asked.Name == "node1" &&
		(review.Spec.User == asked.Verb+"+"+asked.Subresource || slices.Contains(review.Spec.Groups, "admins"))
	_ = json.NewEncoder(w).Encode(review)
}

func (*rig) All() []*v1.Pod {
	return []*v1.Pod{{
		ObjectMeta: metav1.ObjectMeta{Namespace: "ns", Name: "p", UID: "uid"},
		Status: v1.PodStatus{ContainerStatuses: []v1.ContainerStatus{
			{Name: "c", ContainerID: "fake://c", State: v1.ContainerState{Running: &v1.ContainerStateRunning{}}},
			{Name: "hook", ContainerID: "fake://hook", State: v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "ContainerCreating"}}},
			{Name: "ended", ContainerID: "fake://ended", State: v1.ContainerState{Terminated: &v1.ContainerStateTerminated{}}},
			{Name: "waits", State: v1.ContainerState{Waiting: &v1.ContainerStateWaiting{Reason: "ErrImagePull"}}},
		}},
	}}
}

func (r *rig) Lookup(namespace, name string) (Pod, bool) {
	return Pod{Pod: r.All()[0], MirrorUID: "mirror", SandboxID: "sandbox"}, namespace == "ns" && name == "p"
}

func (*rig) ListPodSandbox(context.Context, *cri.ListPodSandboxRequest, ...grpc.CallOption) (*cri.ListPodSandboxResponse, error) {
	return &cri.ListPodSandboxResponse{Items: []*cri.PodSandbox{
		{Id: "dead", State: cri.PodSandboxState_SANDBOX_NOTREADY, Metadata: &cri.PodSandboxMetadata{Name: "ended", Uid: "other"}},
		{Id: "sandbox", Metadata: &cri.PodSandboxMetadata{Name: "p", Uid: "uid"}},
	}}, nil
}

func (*rig) ListContainers(context.Context, *cri.ListContainersRequest, ...grpc.CallOption) (*cri.ListContainersResponse, error) {
	return &cri.ListContainersResponse{Containers: []*cri.Container{{PodSandboxId: "sandbox", Metadata: &cri.ContainerMetadata{Name: "c"}}}}, nil
}

func (r *rig) ContainerStatus(_ context.Context, request *cri.ContainerStatusRequest, _ ...grpc.CallOption) (*cri.ContainerStatusResponse, error) {
	state := cri.ContainerState_CONTAINER_RUNNING
	if request.GetContainerId() == "ended" {
		state = cri.ContainerState_CONTAINER_EXITED
	}
	return &cri.ContainerStatusResponse{Status: &cri.ContainerStatus{State: state, LogPath: filepath.Join(r.dir, request.GetContainerId())}}, nil
}

func (*rig) ExecSync(_ context.Context, request *cri.ExecSyncRequest, _ ...grpc.CallOption) (*cri.ExecSyncResponse, error) {
	return &cri.ExecSyncResponse{Stdout: []byte(strings.Join(request.GetCmd(), "|"))}, nil
}

func (*rig) CheckpointContainer(context.Context, *cri.CheckpointContainerRequest, ...grpc.CallOption) (*cri.CheckpointContainerResponse, error) {
	return &cri.CheckpointContainerResponse{}, nil
}

type credential func(*http.Request)

func token(text string) credential {
	return func(r *http.Request) { r.Header.Set("Authorization", "Bearer "+text) }
}

func certificate(ca *certstest.Authority, template x509.Certificate) credential {
	issued, _ := ca.Issue(template)
	return func(r *http.Request) {
		r.TLS = &tls.ConnectionState{PeerCertificates: []*x509.Certificate{certstest.Parse(issued)}}
	}
}

func admin() x509.Certificate {
	return x509.Certificate{Subject: pkix.Name{CommonName: "a", Organization: []string{"admins"}}}
}

// call sends "METHOD PATH".
func (r *rig) call(handler http.Handler, request string, credentials ...credential) (int, string) {
	method, path, _ := strings.Cut(request, " ")
	sent := httptest.NewRequestWithContext(r.t.Context(), method, path, strings.NewReader("0"))
	for _, add := range credentials {
		add(sent)
	}
	reply := httptest.NewRecorder()
	handler.ServeHTTP(reply, sent)
	body, _ := io.ReadAll(reply.Body)
	return reply.Code, string(body)
}

func TestEveryRouteAgainstEveryCaller(t *testing.T) {
	table := []struct {
		request string
		rights  string // any of which admits a caller
		// The status for such a caller, the same without debugging handlers, and on the read-only port.
		admitted, undebugged, readOnly int
	}{
		{"GET /healthz", "get+healthz get+proxy", 200, 200, 200},
		{"GET /healthz/ping", "get+healthz get+proxy", 200, 200, 200},
		{"GET /pods", "get+pods get+proxy", 200, 200, 200},
		{"GET /pods/", "get+pods get+proxy", 200, 200, 200},
		{"POST /pods", "create+pods create+proxy", 405, 405, 405},
		{"GET /why", "get+pods get+proxy", 200, 200, 405},
		{"GET /why/ns/p", "get+pods get+proxy", 200, 200, 405},
		{"GET /runningpods", "get+pods get+proxy", 200, 405, 405},
		{"GET /runningpods/", "get+pods get+proxy", 200, 405, 405},
		{"GET /configz", "get+configz get+proxy", 200, 404, 404},
		{"GET /stats/summary", "get+stats", 200, 200, 200},
		{"GET /stats/absent", "get+stats", 404, 404, 404},
		{"GET /metrics", "get+metrics", 200, 200, 200},
		{"GET /metrics/resource", "get+metrics", 200, 200, 200},
		{"GET /logs", "get+log", 301, 405, 405},
		{"GET /logs/c", "get+log", 200, 405, 405},
		{"GET /containerLogs/ns/p/c", "get+proxy", 200, 405, 405},
		{"POST /run/ns/p/c?cmd=true", "create+proxy", 200, 405, 405},
		{"POST /run/ns/p/uid/c?cmd=true", "create+proxy", 200, 405, 405},
		{"GET /run/ns/p/c?cmd=true", "get+proxy", 405, 405, 405},
		{"POST /exec/ns/absent/c?output=1", "create+proxy", 404, 405, 405},
		{"GET /exec/ns/p/uid/c", "get+proxy", 400, 405, 405},
		{"POST /attach/ns/p/c", "create+proxy", 400, 405, 405},
		{"GET /attach/ns/p/stale/c?output=1", "get+proxy", 404, 405, 405},
		{"POST /portForward/ns/absent", "create+proxy", 404, 405, 405},
		{"GET /portForward/ns/p/stale", "get+proxy", 404, 405, 405},
		{"POST /checkpoint/ns/p/c", "create+checkpoint", 200, 404, 404},
		{"GET /debug/pprof/", "get+proxy", 200, 405, 405},
		{"GET /debug/pprof/cmdline", "get+proxy", 200, 405, 405},
		{"GET /debug/pprof/symbol", "get+proxy", 200, 405, 405},
		{"PUT /debug/pprof/profile", "update+proxy", 405, 405, 405},
		{"PUT /debug/pprof/trace", "update+proxy", 405, 405, 405},
		{"PUT /debug/flags/v", "update+proxy", 200, 404, 404},
		{"GET /absent", "get+proxy", 404, 404, 404},
	}
	synctest.Test(t, func(t *testing.T) {
		r, undebugged := newRig(t, ""), newRig(t, "enableDebuggingHandlers: false")
		secure, expired, server := r.secureHandler(), admin(), admin()
		expired.NotBefore, expired.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(-time.Second)
		server.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
		covered := map[string]bool{}
		for _, tc := range table {
			expect := func(who string, want int, handler http.Handler, credentials ...credential) {
				if got, body := r.call(handler, tc.request, credentials...); got != want {
					t.Errorf("%s, %s: got %d %.80q, want %d", tc.request, who, got, body, want)
				}
			}
			expect("no credentials", 401, secure)
			expect("a made-up token", 401, secure, token("made-up"))
			expect("another CA's certificate", 401, secure, certificate(certstest.New(), admin()))
			expect("an expired certificate", 401, secure, certificate(r.ca, expired))
			expect("a server's certificate", 401, secure, certificate(r.ca, server))
			expect("a certificate without rights", 403, secure, certificate(r.ca, x509.Certificate{Subject: pkix.Name{CommonName: "visitor"}}))
			expect("an administrator", tc.admitted, secure, certificate(r.ca, admin()))
			expect("without debugging handlers", tc.undebugged, undebugged.secureHandler(), certificate(undebugged.ca, admin()))
			expect("on the read-only port", tc.readOnly, r.readOnlyHandler())
			if !strings.Contains(tc.request, "/healthz") {
				expect("on the health port", 404, r.healthHandler())
			}
			for _, verb := range []string{"get", "create", "update"} {
				for _, subresource := range []string{"", "healthz", "pods", "configz", "stats", "metrics", "log", "proxy", "checkpoint"} {
					right, want := verb+"+"+subresource, 403
					if slices.Contains(strings.Fields(tc.rights), right) {
						want = tc.admitted
					}
					expect(right, want, secure, token("user:"+right))
				}
			}
			r.call(secure, tc.request, func(request *http.Request) {
				_, pattern := secure.(*http.ServeMux).Handler(request)
				covered[pattern] = true
			})
		}
		for _, rt := range r.routes() {
			for _, pattern := range rt.patterns {
				if !covered[pattern] {
					t.Errorf("the table has no request for %s", pattern)
				}
			}
		}
	})
}

func TestAuthenticationAndAuthorizationSettings(t *testing.T) {
	const open = "authentication: {anonymous: {enabled: true}}\nauthorization: {mode: AlwaysAllow}"
	none := func(*http.Request) {}
	for _, tc := range []struct {
		name, fields, request string
		credential            credential
		want                  int
	}{
		{"anonymous callers are still reviewed", "authentication: {anonymous: {enabled: true}}", "GET /pods", none, 403},
		{"an open node", open, "GET /pods", none, 200},
		{"a bad token is not anonymous", open, "GET /pods", token("made-up"), 401},
		{"a bad certificate is not anonymous", open, "GET /pods", certificate(certstest.New(), admin()), 401},
		{"tokens can be turned off", "authentication: {webhook: {enabled: false}}", "GET /pods", token("user:get+pods"), 401},
		{"without fine-grained rights", "featureGates: {KubeletFineGrainedAuthz: false}", "GET /pods", token("user:get+pods"), 403},
		{"no node logs", "enableSystemLogHandler: false", "GET /logs/", token("user:get+log"), 405},
		{"no profiles", "enableProfilingHandler: false", "GET /debug/pprof/heap", token("user:get+proxy"), 405},
		{"no log level", "enableDebugFlagsHandler: false", "PUT /debug/flags/v", token("user:update+proxy"), 405},
	} {
		t.Run(tc.name, func(t *testing.T) {
			r := newRig(t, tc.fields)
			if got, body := r.call(r.secureHandler(), tc.request, tc.credential); got != tc.want {
				t.Errorf("got %d %q, want %d", got, body, tc.want)
			}
		})
	}
}

func TestReviewsAreCachedForTheirTTLAndFailClosed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, "")
		caller := certificate(r.ca, admin())
		for i, step := range []struct {
			wait       time.Duration
			down       bool
			credential credential
			status     int
			reviews    int32
		}{
			{0, false, token("user:get+stats"), 200, 2},
			{0, false, caller, 200, 1},
			{119 * time.Second, true, token("user:get+stats"), 200, 0},
			{2 * time.Second, true, token("user:get+stats"), 401, 1},
			{0, false, token("user:get+stats"), 200, 1},
			{3 * time.Minute, true, caller, 500, 1},
			{0, false, token("user:nobody"), 403, 2},
			{29 * time.Second, false, token("user:nobody"), 403, 0},
			{2 * time.Second, false, token("user:nobody"), 403, 1},
		} {
			time.Sleep(step.wait)
			r.down.Store(step.down)
			status, _ := r.call(r.secureHandler(), "GET /stats/summary", step.credential)
			if reviews := r.reviews.Swap(0); status != step.status || reviews != step.reviews {
				t.Errorf("step %d: got %d after %d reviews, want %d after %d", i, status, reviews, step.status, step.reviews)
			}
		}
	})
}

func TestReplies(t *testing.T) {
	r := newRig(t, "staticPodURL: https://me:secret@pods.test/\nstaticPodURLHeader: {Authorization: [secret]}")
	for _, tc := range []struct {
		request string
		status  int
		part    string
	}{
		{"GET /pods", 200, `{"kind":"PodList","apiVersion":"v1","metadata":{},"items":[{"metadata":{"name":"p"`},
		{"GET /runningpods/", 200, `"items":[{"metadata":{"name":"p","uid":"uid"},"spec":{"containers":[{"name":"c"`},
		{"GET /configz", 200, `{"kubeletconfig":{"kind":"KubeletConfiguration","apiVersion":"kubelet.config.k8s.io/v1beta1",`},
		{"GET /configz", 200, `"staticPodURL":"\u003cmasked\u003e","staticPodURLHeader":{"Authorization":["\u003cmasked\u003e"]}`},
		{"POST /run/ns/p/mirror/c?cmd=echo+a", 200, "echo|a"},
		{"POST /run/ns/p/waits?cmd=true", 500, "not running"},
		{"POST /run/ns/p/ended?cmd=true", 500, "not running"},
		{"POST /run/ns/p/hook?cmd=true", 200, "true"},
		{"POST /checkpoint/ns/p/c", 200, "/checkpoints/checkpoint-p_ns-c-"},
		{"POST /checkpoint/ns/p/..%2F..%2Fx", 404, "not found"},
		{"POST /checkpoint/ns/p/c?timeout=soon", 400, "timeout"},
		{"GET /logs/..%2F..%2F..%2F..%2Fetc%2Fpasswd", 404, "not found"},
		{"GET /containerLogs/ns/p/c?timestamps=true&follow=false", 200, "2026-01-01T00:00:00.000000000Z hello\n"},
		{"GET /containerLogs/ns/p/c?previous=true", 400, "previous terminated container"},
		{"GET /containerLogs/ns/p/waits", 400, "is waiting to start: ErrImagePull"},
		{"GET /containerLogs/ns/p/absent", 404, "not found"},
		{"GET /containerLogs/ns/p/c?tailLines=-1", 422, "tailLines must be 0 or more"},
		{"GET /containerLogs/ns/p/c?limitBytes=x", 400, "limitBytes must be a whole number"},
		{"GET /containerLogs/ns/p/c?sinceSeconds=1&sinceTime=2026-01-01T00:00:00Z", 422, "not both"},
	} {
		if status, body := r.call(r.secureHandler(), tc.request, certificate(r.ca, admin())); status != tc.status || !strings.Contains(body, tc.part) {
			t.Errorf("%s: got %d %.300q, want %d with %q", tc.request, status, body, tc.status, tc.part)
		}
	}
}

func TestAStreamIsRefusedWithAStatusThatItsClientCanRead(t *testing.T) {
	r := newRig(t, "")
	upgrade := func(request *http.Request) { request.Header.Set("Connection", "Upgrade") }
	code, body := r.call(r.secureHandler(), "POST /exec/ns/p/ended?output=1", certificate(r.ca, admin()), upgrade)
	var answer metav1.Status
	err := json.Unmarshal([]byte(body), &answer)
	if err != nil || code != 500 || answer.Status != metav1.StatusFailure || !strings.HasPrefix(answer.Message, `container not found ("ended")`) {
		t.Errorf("got %d %s, %v", code, body, err)
	}
}
