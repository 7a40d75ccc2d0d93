package certs

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"time"

	certificatesv1 "k8s.io/api/certificates/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/transport"
	"k8s.io/client-go/util/connrotation"
	"k8s.io/klog/v2"

	"deckhand/agent/internal/cluster/kube"
	"deckhand/agent/internal/config"
	"deckhand/internal/atomicfile"
	"deckhand/internal/wake"
)

// A Client holds the node's credentials for the API server, and does TLS bootstrap
// and client certificate rotation. Only [Client.Run] changes the certificate.
type Client struct {
	config *config.Config
	dialer *connrotation.Dialer
	rest   *rest.Config

	// The rest is unused if the kubeconfig's credentials are taken as they are.
	renewer *renewer
	// server is where the node connects, without credentials.
	server *rest.Config
	// bootstrapping means that the kubeconfig is missing or unusable, and must be
	// written once there is a certificate.
	bootstrapping bool

	mu        sync.Mutex
	presented *tls.Certificate // the one that new connections present
	rotated   wake.Broadcast   // fires, under mu, when presented changes
}

// NewClient reads the kubeconfig, or failing that the bootstrap one.
func NewClient(c *config.Config) (*Client, error) {
	client := &Client{config: c,
		dialer: connrotation.NewDialer((&net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}).DialContext)}
	own, err := readKubeconfig(c, "--kubeconfig", c.Kubeconfig)
	var given *tls.Certificate
	var givenPEM *pemPair
	if err == nil {
		given, givenPEM, err = certificateIn(own)
	}
	if c.BootstrapKubeconfig != "" && (err != nil || given != nil && !usable(given)) {
		bootstrap, bootstrapErr := readKubeconfig(c, "--bootstrap-kubeconfig", c.BootstrapKubeconfig)
		if bootstrapErr == nil {
			own = bootstrap
			given = nil
			err = nil
			client.bootstrapping = true
		} else if err != nil {
			err = errors.Join(err, bootstrapErr)
		}
	}
	if err != nil {
		return nil, err
	}
	s := store{c.CertDir, "kubelet-client"}
	// Without rotateCertificates, the agent replaces only a certificate that came from TLS bootstrap.
	if !c.RotateCertificates && !client.bootstrapping && (c.BootstrapKubeconfig == "" || own.CertFile != s.currentPath()) {
		own.Dial = client.dialer.DialContext
		client.rest = own
		return client, nil
	}

	client.server = rest.AnonymousClientConfig(own)
	client.renewer = newRenewer(s, certificatesv1.KubeAPIServerClientKubeletSignerName, certificatesv1.UsageClientAuth, c.NodeName)
	stored, _ := s.load() // One that is missing or damaged is replaced.
	if !usable(stored) && usable(given) {
		stored, client.renewer.unstored = given, givenPEM
	}
	client.renewer.current.Store(stored)
	client.presented = stored
	return client, client.buildTransport()
}

// Kubeconfig returns the settings in the kubeconfig, or failing that in the bootstrap one, as they are now.
func Kubeconfig(c *config.Config) (*rest.Config, error) {
	own, err := readKubeconfig(c, "--kubeconfig", c.Kubeconfig)
	if err != nil && c.BootstrapKubeconfig != "" {
		return readKubeconfig(c, "--bootstrap-kubeconfig", c.BootstrapKubeconfig)
	}
	return own, err
}

func readKubeconfig(c *config.Config, flag, path string) (*rest.Config, error) {
	file, err := (&clientcmd.ClientConfigLoadingRules{ExplicitPath: path}).Load()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	loaded, err := clientcmd.NewNonInteractiveClientConfig(*file, file.CurrentContext, &clientcmd.ConfigOverrides{}, nil).ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("%s: %s: %w", flag, path, err)
	}
	// Audit rules and flow schemas know nodes by the kubelet's name.
	loaded.UserAgent = "kubelet/" + c.Release.Version()
	return loaded, nil
}

// certificateIn returns a kubeconfig's client certificate, parsed and as written, or nil if it has none.
func certificateIn(loaded *rest.Config) (*tls.Certificate, *pemPair, error) {
	loaded = rest.CopyConfig(loaded)
	if err := rest.LoadTLSFiles(loaded); err != nil || len(loaded.CertData) == 0 {
		return nil, nil, err
	}
	pair, err := parsePair(loaded.CertData, loaded.KeyData)
	if err != nil {
		return nil, nil, fmt.Errorf("--kubeconfig: the client certificate: %w", err)
	}
	return pair, &pemPair{loaded.CertData, loaded.KeyData}, nil
}

// buildTransport makes each new connection present the current certificate.
func (c *Client) buildTransport() error {
	settings, err := c.server.TransportConfig()
	if err != nil {
		return fmt.Errorf("--kubeconfig: %w", err)
	}
	settings.DialHolder = &transport.DialHolder{Dial: c.dialer.DialContext}
	settings.TLS.GetCertHolder = &transport.GetCertHolder{GetCert: func() (*tls.Certificate, error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.presented, nil
	}}
	inner, err := transport.New(settings)
	if err != nil {
		return fmt.Errorf("--kubeconfig: %w", err)
	}
	c.rest = &rest.Config{Host: c.server.Host, UserAgent: c.server.UserAgent, Transport: &certWaitTransport{c, inner}}
	return nil
}

// A certWaitTransport makes requests wait while there is no usable certificate.
// They are sent as soon as one arrives, and never anonymously.
type certWaitTransport struct {
	client *Client
	inner  http.RoundTripper
}

func (t *certWaitTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	for {
		t.client.mu.Lock()
		rotated := t.client.rotated.Next()
		certificate := t.client.presented
		t.client.mu.Unlock()
		if usable(certificate) {
			return t.inner.RoundTrip(r)
		}
		select {
		case <-rotated:
		case <-r.Context().Done():
			if r.Body != nil {
				_ = r.Body.Close()
			}
			return nil, fmt.Errorf("the node has no valid client certificate yet: %w", r.Context().Err())
		}
	}
}

// REST returns the configuration for API clients. It stays valid across rotations.
func (c *Client) REST() *rest.Config {
	settings := rest.CopyConfig(c.rest)
	settings.ContentType = c.config.ContentType
	return settings
}

// Reconnect closes every connection to the API server.
func (c *Client) Reconnect() { c.dialer.CloseAll() }

// Run obtains a certificate if there is none, and renews it, until ctx ends.
// api is a client made from [Client.REST].
func (c *Client) Run(ctx context.Context, api *kube.Client) {
	if c.renewer == nil {
		logExpiry(ctx, c.Expired)
		return
	}
	logger := klog.FromContext(ctx)
	c.renewer.flush(ctx) // kubeadm points the kubeconfig at the store once that exists.
	for expiryLogged := false; ctx.Err() == nil; {
		c.finishBootstrap(logger)
		if wait := c.untilDue(); wait > 0 {
			c.renewer.rest(ctx, wait, nil)
			continue
		}
		if err := c.Expired(); err != nil && !expiryLogged {
			logger.Error(err, "A certificate has expired")
			expiryLogged = true
		}
		err := c.renew(ctx, api)
		if err == nil {
			expiryLogged = false
			c.finishBootstrap(logger)
			c.present(c.renewer.current.Load())
		}
		c.renewer.backOff(ctx, err, c.untilDue() <= 0)
	}
}

// present switches to a new certificate. A connection keeps the one that it was
// opened with, so all are closed. Waiting requests are then sent on new ones.
func (c *Client) present(certificate *tls.Certificate) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.presented = certificate
	c.Reconnect()
	c.rotated.Fire()
}

// finishBootstrap writes the kubeconfig, if that is still to do and there is a certificate.
func (c *Client) finishBootstrap(logger klog.Logger) {
	if !c.bootstrapping || !usable(c.renewer.current.Load()) {
		return
	}
	err := c.writeKubeconfig()
	c.bootstrapping = err != nil
	if err != nil {
		logger.Error(err, "Cannot write the kubeconfig", "path", c.config.Kubeconfig)
	}
}

func (c *Client) untilDue() time.Duration {
	current := c.renewer.current.Load()
	switch {
	case current == nil:
		return 0
	case c.config.RotateCertificates:
		return c.renewer.untilRenewal()
	default:
		return time.Until(current.Leaf.NotAfter)
	}
}

// renew gets a new certificate. It authenticates with the current one while that
// is valid, then with the kubeconfig, and last with the bootstrap kubeconfig.
func (c *Client) renew(ctx context.Context, api *kube.Client) error {
	if current := c.renewer.current.Load(); usable(current) {
		ctx, cancel := context.WithDeadline(ctx, current.Leaf.NotAfter)
		defer cancel()
		return c.renewer.obtain(ctx, api, x509.CertificateRequest{})
	}
	// The files are read each time, so that repairing one needs no restart.
	if stored, _ := c.renewer.store.load(); usable(stored) {
		c.renewer.current.Store(stored)
		c.renewer.unstored = nil
		return nil
	}
	own, err := readKubeconfig(c.config, "--kubeconfig", c.config.Kubeconfig)
	if err == nil {
		var given *tls.Certificate
		given, _, err = certificateIn(own)
		if usable(given) {
			c.renewer.current.Store(given)
			c.bootstrapping = false // Someone has repaired the kubeconfig: it must not be overwritten.
			return nil
		} else if given != nil {
			err = cmp.Or(c.Expired(), errors.New("the client certificate has expired"))
		}
	}
	if err != nil && c.config.BootstrapKubeconfig != "" {
		ownErr := err
		own, err = readKubeconfig(c.config, "--bootstrap-kubeconfig", c.config.BootstrapKubeconfig)
		if err != nil {
			err = fmt.Errorf("%w: %w", ownErr, err)
		}
		c.bootstrapping = c.bootstrapping || err == nil
	}
	if err != nil {
		return err
	}
	// These credentials are needed only once, and so is their connection.
	dialer := connrotation.NewDialer((&net.Dialer{Timeout: 30 * time.Second}).DialContext)
	defer dialer.CloseAll()
	own.Dial, own.ContentType = dialer.DialContext, c.config.ContentType
	bootstrap, err := kube.New(own)
	if err != nil {
		return err
	}
	return c.renewer.obtain(ctx, bootstrap, x509.CertificateRequest{})
}

// writeKubeconfig lets the next start, and tools such as kubeadm, use the store.
func (c *Client) writeKubeconfig() error {
	cluster := &clientcmdapi.Cluster{Server: c.server.Host, TLSServerName: c.server.ServerName, InsecureSkipTLSVerify: c.server.Insecure,
		CertificateAuthority: c.server.CAFile}
	if cluster.CertificateAuthority == "" {
		cluster.CertificateAuthorityData = c.server.CAData
	}
	link := c.renewer.store.currentPath()
	data, err := clientcmd.Write(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"default-cluster": cluster},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"default-auth": {ClientCertificate: link, ClientKey: link}},
		Contexts:       map[string]*clientcmdapi.Context{"default-context": {Cluster: "default-cluster", AuthInfo: "default-auth", Namespace: "default"}},
		CurrentContext: "default-context",
	})
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(c.config.Kubeconfig), 0o755); err != nil {
		return err
	}
	return atomicfile.Write(c.config.Kubeconfig, data, 0o600)
}
