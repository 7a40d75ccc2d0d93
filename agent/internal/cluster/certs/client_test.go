package certs

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/apimachinery/pkg/runtime"

	"deckhand/agent/internal/cluster/certs/certstest"
	"deckhand/agent/internal/cluster/kube"
	"deckhand/agent/internal/cluster/kube/kubetest"
	"deckhand/agent/internal/config"
	"deckhand/agent/internal/config/configtest"
)

// A cluster is an API server on loopback that signs every request.
type cluster struct {
	t   *testing.T
	ca  *certstest.Authority
	url string
	dir string

	mu      sync.Mutex
	callers []string // "METHOD by WHOM", of every request but those that follow a signing request
}

func newCluster(t *testing.T) *cluster {
	c, api := &cluster{t: t, ca: certstest.New(), dir: t.TempDir()}, &kubetest.Server{}
	api.Intercept(func(r *http.Request) int {
		who := r.Header.Get("Authorization")
		if len(r.TLS.PeerCertificates) > 0 {
			who = r.TLS.PeerCertificates[0].Subject.CommonName
		}
		if !r.URL.Query().Has("fieldSelector") {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.callers = append(c.callers, r.Method+" by "+who)
		}
		return 0
	})
	pair, err := parsePair(c.ca.Issue(x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}))
	check(t, err)
	server := httptest.NewUnstartedServer(api)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{*pair}, ClientAuth: tls.VerifyClientCertIfGiven, ClientCAs: c.ca.Pool()}
	server.StartTLS()
	var signer sync.WaitGroup
	t.Cleanup(func() {
		signer.Wait()
		server.Close()
	})
	approve := func(requests ...*signingRequest) {
		for _, request := range requests {
			if request.Status.Certificate == nil {
				sign(t, api, c.ca, request)
			}
		}
	}
	signer.Go(func() {
		api.Admin(t).CertificateSigningRequests().ListAndWatch(t.Context(), "", kube.Handler[signingRequest]{
			Replace: func(all []*signingRequest) { approve(all...) }, Update: func(one *signingRequest) { approve(one) }})
	})
	c.url = server.URL
	return c
}

func (c *cluster) kubeconfig(name, user string) {
	check(c.t, os.WriteFile(filepath.Join(c.dir, name), fmt.Appendf(nil, `{apiVersion: v1, kind: Config, current-context: c, users: [{name: u, user: %s}],
  clusters: [{name: c, cluster: {server: %q, certificate-authority-data: %s}}], contexts: [{name: c, context: {cluster: c, user: u}}]}`,
		user, c.url, base64.StdEncoding.EncodeToString(c.ca.PEM)), 0o600))
}

// embedded returns a kubeconfig's user with a certificate named "given".
func (c *cluster) embedded(from, until time.Duration) string {
	certificate, key := c.ca.Issue(x509.Certificate{Subject: pkix.Name{CommonName: "given"}, NotBefore: time.Now().Add(from), NotAfter: time.Now().Add(until)})
	return fmt.Sprintf("{client-certificate-data: %s, client-key-data: %s}", base64.StdEncoding.EncodeToString(certificate), base64.StdEncoding.EncodeToString(key))
}

func (c *cluster) config(fields string) *config.Config {
	return configtest.New(c.t, fields, "--kubeconfig="+filepath.Join(c.dir, "own"), "--bootstrap-kubeconfig="+filepath.Join(c.dir, "bootstrap"),
		"--kube-api-content-type="+runtime.ContentTypeJSON)
}

func (c *cluster) start(cfg *config.Config) (*Client, *kube.Client) {
	credentials, err := NewClient(cfg)
	check(c.t, err)
	api, err := kube.New(credentials.REST())
	check(c.t, err)
	var running sync.WaitGroup
	c.t.Cleanup(running.Wait)
	running.Go(func() { credentials.Run(c.t.Context(), api) })
	return credentials, api
}

// call makes a request, and returns who has called so far.
func (c *cluster) call(api *kube.Client) string {
	_, err := api.Nodes().List(c.t.Context(), "")
	check(c.t, err)
	c.mu.Lock()
	defer c.mu.Unlock()
	return strings.Join(slices.Compact(slices.Clone(c.callers)), ", ")
}

func TestBootstrapTokenIsUsedWhenThereIsNoValidCertificate(t *testing.T) {
	for _, name := range []string{"no kubeconfig", "an expired certificate"} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			c.kubeconfig("bootstrap", "{token: secret}")
			if name != "no kubeconfig" {
				c.kubeconfig("own", c.embedded(-2*time.Hour, -time.Hour))
			}
			cfg := c.config("")
			_, api := c.start(cfg)
			// The call is made before the certificate exists, and waits for it.
			if got, want := c.call(api), "POST by Bearer secret, GET by system:node:node1"; got != want {
				t.Errorf("got %s, want %s", got, want)
			}
			own, err := readKubeconfig(cfg, "", cfg.Kubeconfig)
			check(t, err)
			if link := filepath.Join(cfg.CertDir, "kubelet-client-current.pem"); own.CertFile != link || own.KeyFile != link || own.BearerToken != "" {
				t.Errorf("the kubeconfig has %v, want only %s", own, link)
			}
		})
	}
}

func TestAnOldCertificateIsRenewedUnderItsOwnName(t *testing.T) {
	c := newCluster(t)
	c.kubeconfig("own", c.embedded(-100*time.Hour, time.Hour))
	credentials, api := c.start(c.config("rotateCertificates: true"))
	credentials.mu.Lock()
	arrival, old := credentials.rotated.Next(), credentials.presented.Leaf.Subject.CommonName == "given"
	credentials.mu.Unlock()
	if old {
		<-arrival
	}
	if got, want := c.call(api), "POST by given, GET by system:node:node1"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestACertificateThatCannotBeStoredIsStoredLater(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &cluster{t: t, ca: certstest.New(), dir: t.TempDir(), url: "https://127.0.0.1"} // Nothing is due, so it is not called.
		c.kubeconfig("own", c.embedded(-time.Hour, 1000*time.Hour))
		credentials, err := NewClient(c.config("rotateCertificates: true"))
		check(t, err)
		s := credentials.renewer.store
		obstacle := s.currentPath()
		check(t, os.MkdirAll(filepath.Join(obstacle, "full"), 0o700))
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go credentials.Run(ctx, nil)

		time.Sleep(3*storeRetry + time.Second)
		check(t, os.RemoveAll(obstacle))
		time.Sleep(storeRetry)
		if stored, err := s.load(); !usable(stored) {
			t.Errorf("the store has no certificate: %v", err)
		}
		if files, _ := os.ReadDir(s.dir); len(files) != 2 {
			t.Errorf("the store holds %v, want one file and its link", files)
		}
	})
}

func TestWithoutRotationTheKubeconfigIsUsedAsItIs(t *testing.T) {
	c := newCluster(t)
	c.kubeconfig("own", c.embedded(-100*time.Hour, time.Hour))
	if _, api := c.start(c.config("")); c.call(api) != "GET by given" {
		t.Errorf("got %s", c.call(api))
	}
}

func TestWithNeitherKubeconfigBothAreNamed(t *testing.T) {
	if _, err := NewClient(newCluster(t).config("")); err == nil || !strings.Contains(err.Error(), "--kubeconfig") || !strings.Contains(err.Error(), "--bootstrap-kubeconfig") {
		t.Errorf("got %v", err)
	}
}

func TestExpiredCertificateIsNamed(t *testing.T) {
	for _, fields := range []string{"", "rotateCertificates: true"} {
		c := newCluster(t)
		for until, expired := range map[time.Duration]bool{-time.Hour: true, time.Hour: false} {
			c.kubeconfig("own", c.embedded(-2*time.Hour, until))
			credentials, err := NewClient(c.config(fields))
			check(t, err)
			err = credentials.Expired()
			if (err != nil) != expired || expired && !strings.Contains(err.Error(), filepath.Join(c.dir, "own")+" expired at") {
				t.Errorf("with %q and an end in %v: %v", fields, until, err)
			}
		}
	}
}
