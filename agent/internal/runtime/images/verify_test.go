package images

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	kubeletv1beta1 "k8s.io/kubelet/config/v1beta1"

	"deckhand/agent/internal/kubeletstate"
	"deckhand/agent/internal/runtime/pullrecords"
)

// A verifyingNode has the image "preloaded". Its registry wants the password "hunter2"
// for all images but "public".
type verifyingNode struct {
	cri.ImageServiceClient
	*Manager
	t         *testing.T
	dir       string
	images    map[string]string // ids by name
	passwords map[string]string // by the name of a Secret
	pulls     int
	arrived   func() // runs once a pulled image is there, before the pull returns
}

func newVerifyingNode(t *testing.T, policy kubeletv1beta1.ImagePullCredentialsVerificationPolicy) *verifyingNode {
	g := &verifyingNode{t: t, dir: t.TempDir(), images: map[string]string{"preloaded:latest": "id-preloaded"},
		passwords: map[string]string{"own": "hunter2", "copy": "hunter2", "wrong": "guess"}, arrived: func() {}}
	g.restart(policy)
	return g
}

func (g *verifyingNode) restart(policy kubeletv1beta1.ImagePullCredentialsVerificationPolicy, allowlist ...string) {
	verifier := &Verifier{Policy: policy, Allowlist: allowlist, Records: pullrecords.NewStore(g.dir, "boot"), Service: g}
	inherited, err := kubeletstate.ReadPulls(g.dir)
	if err := errors.Join(err, verifier.Start(g.t.Context(), inherited)); err != nil {
		g.t.Fatal(err)
	}
	g.Manager = New(Options{Service: g, Events: g, Credentials: &Credentials{Secrets: g, Events: g}, Verifier: verifier, Pulled: func() {}})
}

func (*verifyingNode) Event(runtime.Object, string, string, string) {}

func (g *verifyingNode) Secret(_ context.Context, _ types.UID, _, name string) (*v1.Secret, error) {
	secret := &v1.Secret{Type: v1.SecretTypeDockercfg, Data: map[string][]byte{
		v1.DockerConfigKey: fmt.Appendf(nil, `{"docker.io": {"username": "ann", "password": %q}}`, g.passwords[name])}}
	secret.UID = types.UID(name)
	return secret, nil
}

func (g *verifyingNode) ListImages(context.Context, *cri.ListImagesRequest, ...grpc.CallOption) (*cri.ListImagesResponse, error) {
	list := &cri.ListImagesResponse{}
	for _, id := range g.images {
		list.Images = append(list.Images, &cri.Image{Id: id})
	}
	return list, nil
}

func (g *verifyingNode) ImageStatus(_ context.Context, r *cri.ImageStatusRequest, _ ...grpc.CallOption) (*cri.ImageStatusResponse, error) {
	for name, id := range g.images {
		if asked := r.GetImage().GetImage(); asked == name || strings.TrimSuffix(asked, ":latest") == id {
			return &cri.ImageStatusResponse{Image: &cri.Image{Id: id}}, nil
		}
	}
	return &cri.ImageStatusResponse{}, nil
}

func (g *verifyingNode) PullImage(_ context.Context, r *cri.PullImageRequest, _ ...grpc.CallOption) (*cri.PullImageResponse, error) {
	g.pulls++
	name := r.GetImage().GetImage()
	if name != "public:latest" && r.GetAuth().GetPassword() != "hunter2" {
		return nil, errors.New("401 Unauthorized")
	}
	g.images[name] = "id-" + path.Base(pullrecords.Repository(name))
	g.arrived()
	return &cri.PullImageResponse{ImageRef: g.images[name]}, nil
}

// expect checks whether a request is "served" from the node, "pulled" or "refused".
func (g *verifyingNode) expect(want string, r Request) {
	g.t.Helper()
	before := g.pulls
	got := "served"
	if _, err := g.Ensure(g.t.Context(), r); err != nil {
		got = "refused"
	} else if g.pulls > before {
		got = "pulled"
	}
	if got != want {
		g.t.Errorf("%s with %v is %s, want %s", r.Image, r.Pod.Spec.ImagePullSecrets, got, want)
	}
}

func with(policy v1.PullPolicy, r Request) Request {
	r.Policy = policy
	return r
}

func TestAPulledImageServesOnlyThoseWhoCouldPullIt(t *testing.T) {
	g := newVerifyingNode(t, kubeletv1beta1.NeverVerifyPreloadedImages)
	g.expect("pulled", request("a", "private", "wrong", "own"))
	g.expect("pulled", request("a", "public", "wrong"))
	for range 2 {
		g.expect("served", request("a", "private", "own"))
		g.expect("served", with(v1.PullNever, request("b", "private", "copy")))
		g.expect("refused", request("a", "private", "wrong"))
		g.expect("refused", request("b", "private"))
		g.expect("refused", with(v1.PullNever, request("b", "id-private")))
		g.expect("served", request("b", "preloaded"))
		g.restart(kubeletv1beta1.NeverVerifyPreloadedImages)
		g.passwords["own"] = "rotated"
		g.passwords["copy"] = "rotated too"
	}
	g.expect("pulled", request("b", "public"))
	g.expect("served", with(v1.PullNever, request("c", "public")))

	restarting := request("a", "private") // Its Secret has been deleted.
	restarting.UsedImageRefs = []string{"id-private"}
	g.expect("served", restarting)

	err := filepath.WalkDir(g.dir, func(path string, _ fs.DirEntry, err error) error {
		if data, _ := os.ReadFile(path); strings.Contains(string(data), "hunter2") || strings.Contains(string(data), `"ann"`) {
			t.Errorf("%s holds a login: %s", path, data)
		}
		return err
	})
	if err != nil {
		t.Error(err)
	}
}

func TestPoliciesForPreloadedImages(t *testing.T) {
	g := newVerifyingNode(t, kubeletv1beta1.NeverVerifyPreloadedImages)
	g.arrived = func() { g.expect("served", with(v1.PullNever, request("b", "preloaded"))) }
	g.expect("pulled", with(v1.PullAlways, request("a", "preloaded", "own")))
	g.expect("served", request("b", "preloaded"))
	g.arrived = func() {}

	for pattern, want := range map[string]string{"preloaded": "served", "docker.io/*": "served", "docker.io/lib/*": "refused", "pre": "refused"} {
		g.restart(kubeletv1beta1.NeverVerifyAllowlistedImages, pattern)
		g.expect(want, request("b", "preloaded"))
	}
	g.restart(kubeletv1beta1.AlwaysVerify)
	g.expect("refused", request("b", "preloaded"))
	g.expect("pulled", request("a", "preloaded", "own"))
	g.expect("served", request("a", "preloaded", "own"))
	g.restart(kubeletv1beta1.NeverVerify)
	g.expect("served", request("b", "preloaded"))
}

func TestAnExemptImageStaysSoWhenItIsPulledUnderAnotherName(t *testing.T) {
	for policy, otherName := range map[kubeletv1beta1.ImagePullCredentialsVerificationPolicy]string{
		kubeletv1beta1.NeverVerifyPreloadedImages: "served", kubeletv1beta1.NeverVerifyAllowlistedImages: "refused",
	} {
		t.Run(string(policy), func(t *testing.T) {
			g := newVerifyingNode(t, policy)
			g.restart(policy, "preloaded")
			crashed := t.TempDir()
			imported := with(v1.PullNever, request("b", "preloaded"))
			g.arrived = func() {
				g.expect("served", imported)
				if err := os.CopyFS(crashed, os.DirFS(g.dir)); err != nil {
					t.Error(err)
				}
			}
			g.expect("pulled", request("a", "mirror/preloaded", "own"))
			g.arrived = func() {}
			g.expect("served", imported)
			g.expect("served", request("a", "mirror/preloaded", "own"))
			for _, dir := range []string{g.dir, crashed} {
				g.dir = dir
				g.restart(policy, "preloaded")
				g.expect("served", imported)
				g.expect(otherName, with(v1.PullNever, request("b", "mirror/preloaded")))
			}
		})
	}
}

func TestAPreloadedImageStaysSoAcrossAHandback(t *testing.T) {
	const policy = kubeletv1beta1.NeverVerifyAllowlistedImages
	g := newVerifyingNode(t, policy)
	g.restart(policy, "preloaded", "private")
	g.expect("pulled", request("a", "mirror/preloaded", "own"))
	g.expect("pulled", request("a", "private", "own"))
	store := pullrecords.NewStore(g.dir, "boot")
	if err := errors.Join(store.Load(t.Context()), kubeletstate.WritePulls(g.dir, store.Contents())); err != nil {
		t.Fatal(err)
	}
	g.restart(policy, "preloaded", "private")
	g.expect("served", with(v1.PullNever, request("b", "preloaded")))
	g.expect("served", request("a", "mirror/preloaded", "own"))
	g.expect("refused", with(v1.PullNever, request("b", "mirror/preloaded")))
	g.expect("refused", with(v1.PullNever, request("b", "private")))
}

func TestAPulledImageNeverPassesForAPreloadedOne(t *testing.T) {
	const policy = kubeletv1beta1.NeverVerifyPreloadedImages
	g := newVerifyingNode(t, policy)
	crashed := t.TempDir()
	stranger := with(v1.PullNever, request("b", "private"))
	g.arrived = func() {
		g.expect("refused", stranger)
		g.expect("served", request("b", "preloaded"))
		if err := os.CopyFS(crashed, os.DirFS(g.dir)); err != nil {
			t.Error(err)
		}
	}
	g.expect("pulled", request("a", "private", "own"))
	g.arrived = func() {}
	g.dir = crashed
	g.restart(policy)
	g.expect("refused", stranger)

	records, _ := filepath.Glob(g.dir + "/deckhand/pulls/*/*")
	if len(records) != 1 || os.WriteFile(records[0], []byte("{"), 0o600) != nil {
		t.Fatalf("want one record to damage: %q", records)
	}
	for range 2 {
		g.restart(policy)
		g.expect("refused", stranger)
	}
	g.expect("pulled", request("a", "private", "own"))

	delete(g.images, "private:latest")
	g.restart(policy)
	if left, _ := filepath.Glob(g.dir + "/deckhand/pulls/*/*"); len(left) > 0 {
		t.Errorf("the records outlast their image: %q", left)
	}
}
