package images

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"deckhand/agent/internal/podstate"
)

// A registry takes ten seconds for an image, but for ever for "stalled". It
// wants the password "right" for "private".
type registry struct {
	cri.ImageServiceClient
	pulls, open atomic.Int32
}

func (r *registry) ImageStatus(_ context.Context, request *cri.ImageStatusRequest, _ ...grpc.CallOption) (*cri.ImageStatusResponse, error) {
	if name := request.GetImage().GetImage(); strings.HasPrefix(name, "id-") || name == "present:latest" {
		return &cri.ImageStatusResponse{Image: &cri.Image{Id: name}}, nil
	}
	return &cri.ImageStatusResponse{}, nil
}

func (r *registry) PullImage(ctx context.Context, request *cri.PullImageRequest, _ ...grpc.CallOption) (*cri.PullImageResponse, error) {
	r.pulls.Add(1)
	r.open.Add(1)
	defer r.open.Add(-1)
	name := request.GetImage().GetImage()
	done := time.After(10 * time.Second)
	if name == "stalled:latest" {
		done = nil
	}
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-done:
	}
	if name == "private:latest" && request.GetAuth().GetPassword() != "right" {
		return nil, errors.New("401 Unauthorized")
	}
	return &cri.PullImageResponse{ImageRef: "id-" + name}, nil
}

func (*registry) Event(runtime.Object, string, string, string) {}

// Secret holds its own name as the password for Docker Hub.
func (*registry) Secret(_ context.Context, _ types.UID, _, name string) (*v1.Secret, error) {
	return &v1.Secret{Type: v1.SecretTypeDockercfg, Data: map[string][]byte{
		v1.DockerConfigKey: fmt.Appendf(nil, `{"https://index.docker.io/v1/": {"username": "ann", "password": %q}}`, name),
	}}, nil
}

func newManager(options Options) (*Manager, *registry) {
	r := &registry{}
	options.Service = r
	options.Events = r
	options.Credentials = &Credentials{Secrets: r, Events: r}
	options.Pulled = func() {}
	return New(options), r
}

func request(namespace, image string, secrets ...string) Request {
	pod := &v1.Pod{}
	pod.Namespace = namespace
	for _, name := range secrets {
		pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, v1.LocalObjectReference{Name: name})
	}
	return Request{Pod: pod, Image: image, Policy: v1.PullIfNotPresent, Waiting: func(string) {}}
}

func TestPoliciesAndReasons(t *testing.T) {
	for _, tc := range []struct {
		request Request
		policy  v1.PullPolicy
		want    string
	}{
		{request("a", "present"), v1.PullIfNotPresent, "present:latest after 0 pulls"},
		{request("a", "present"), v1.PullAlways, "id-present:latest after 1 pulls"},
		{request("a", "absent"), v1.PullNever, "ErrImageNeverPull after 0 pulls"},
		{request("a", "Bad:Name:1"), v1.PullAlways, "InvalidImageName after 0 pulls"},
		{request("a", "private"), v1.PullAlways, "ErrImagePull after 1 pulls"},
		{request("a", "private", "wrong", "right"), v1.PullAlways, "id-private:latest after 2 pulls"},
	} {
		synctest.Test(t, func(t *testing.T) {
			m, r := newManager(Options{})
			tc.request.Policy = tc.policy
			image, err := m.Ensure(t.Context(), tc.request)
			got := image.GetId()
			if wait, is := errors.AsType[*podstate.WaitError](err); is {
				got = wait.Reason
			}
			got = fmt.Sprintf("%s after %d pulls", got, r.pulls.Load())
			if got != tc.want {
				t.Errorf("%s, %s: %s; want %s", tc.request.Image, tc.policy, got, tc.want)
			}
		})
	}
}

func TestOnlyEqualRequestsShareAPull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, r := newManager(Options{})
		otherHandler := request("a", "app")
		otherHandler.Handler = "kata"
		var pods sync.WaitGroup
		for _, each := range []Request{request("a", "app"), request("a", "app"), request("b", "app"), request("a", "app", "login"), otherHandler} {
			pods.Go(func() {
				if _, err := m.Ensure(t.Context(), each); err != nil {
					t.Error(err)
				}
			})
		}
		pods.Wait()
		if r.pulls.Load() != 4 {
			t.Errorf("%d pulls for five requests of which two are equal", r.pulls.Load())
		}
	})
}

func TestTheLastToLeaveCancelsThePull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, r := newManager(Options{})
		for _, timeout := range []time.Duration{time.Second, 3 * time.Second} {
			go func() {
				ctx, cancel := context.WithTimeout(t.Context(), timeout)
				defer cancel()
				_, _ = m.Ensure(ctx, request("a", "stalled"))
			}()
		}
		for _, want := range []int32{1, 0} {
			time.Sleep(2 * time.Second)
			if r.open.Load() != want {
				t.Errorf("%d pulls are open, want %d", r.open.Load(), want)
			}
		}
	})
}

func TestSerialPullsStaySerial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, r := newManager(Options{Parallel: 1})
		for _, namespace := range []string{"a", "b"} {
			go func() { _, _ = m.Ensure(t.Context(), request(namespace, "stalled")) }()
		}
		time.Sleep(time.Hour)
		if r.pulls.Load() != 1 {
			t.Errorf("%d pulls have begun, want 1", r.pulls.Load())
		}
	})
}

func TestAStalledPullIsReportedAndLeftToTheRuntime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stuck := Download{Bytes: 1, Total: 2, UpdatedAt: time.Now()}
		m, r := newManager(Options{Downloads: func(context.Context) ([]Download, error) { return []Download{stuck, stuck, stuck}, nil }})
		var message atomic.Pointer[string]
		for _, namespace := range []string{"a", "b", "c"} {
			slow := request(namespace, "stalled")
			slow.Waiting = func(progress string) { message.Store(&progress) }
			go func() { _, _ = m.Ensure(t.Context(), slow) }()
		}
		time.Sleep(7 * time.Hour)
		if r.open.Load() != 3 || !strings.Contains(*message.Load(), "no download progress for 6h59m") {
			t.Errorf("%d of 3 pulls go on, and say %q", r.open.Load(), *message.Load())
		}
	})
}

func TestKeysMatch(t *testing.T) {
	for key, want := range map[string]bool{
		"a.example:5000": true, "https://a.example:5000/v1/": true, "a.example:5000/team": true, "*.example:5000": true,
		"a.example": false, "a.example:5001": false, "a.example:5000/crew": false, "*:5000": false, "example:5000": false,
	} {
		if got := matches(key, "a.example:5000/team/app"); got != want {
			t.Errorf("%s: %t", key, got)
		}
	}
}

func TestKeyringErrorsQuoteNoLogin(t *testing.T) {
	for _, text := range []string{`{"auths": {"r": {"auth": "hunter2!"}}}`, `{"auths": hunter2}`} {
		if _, err := parseKeyring([]byte(text), false); err == nil || strings.Contains(err.Error(), "hunter") || strings.Contains(err.Error(), "'h'") {
			t.Errorf("%s gave %v", text, err)
		}
	}
	ring, err := parseKeyring([]byte(`{"auths": {"r": {"auth": "YW5uOnA6dw=="}}}`), false)
	if err != nil || ring["r"].Username != "ann" || ring["r"].Password != "p:w" {
		t.Errorf("got %+v, %v", ring, err)
	}
}

func TestAProvidersAnswerIsCached(t *testing.T) {
	dir := t.TempDir()
	const config = `{kind: CredentialProviderConfig, apiVersion: kubelet.config.k8s.io/v1, providers: [
	  {name: helper, apiVersion: credentialprovider.kubelet.k8s.io/v1, defaultCacheDuration: 1h, matchImages: ["*.example"], env: [{name: WORD, value: w}]}]}`
	const program = `#!/bin/sh
cat >>"$0.calls"
echo '{"apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderResponse", "cacheKeyType": "Registry",
  "auth": {"*.example": {"username": "ann", "password": "'$WORD'"}}}'`
	if err := errors.Join(os.WriteFile(filepath.Join(dir, "c.yaml"), []byte(config), 0o600), os.WriteFile(filepath.Join(dir, "helper"), []byte(program), 0o700)); err != nil {
		t.Fatal(err)
	}
	if _, err := LoadProviders(dir, t.TempDir(), Accounts{}); err == nil || !strings.Contains(err.Error(), "c.yaml: providers[0].name") {
		t.Errorf("a missing program gave %v", err)
	}
	providers, err := LoadProviders(dir, dir, Accounts{})
	if err != nil {
		t.Fatal(err)
	}
	credentials := &Credentials{Providers: providers}
	for repository, want := range map[string]int{"a.example/one": 1, "a.example/two": 1, "b.example/one": 1, "other.test/one": 0} {
		if logins, _ := credentials.For(t.Context(), &v1.Pod{}, repository); len(logins) != want || want > 0 && logins[0].GetPassword() != "w" {
			t.Errorf("%s: %v", repository, logins)
		}
	}
	if calls, _ := os.ReadFile(filepath.Join(dir, "helper.calls")); strings.Count(string(calls), "\n") != 2 {
		t.Errorf("want one call for each registry, got:\n%s", calls)
	}
}
