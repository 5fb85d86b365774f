!rows = tensor<?x64xf32>
func.func @main(%x: !rows) -> !rows {
  %mean = "tf.Const"() {value = dense<0.5> : tensor<f32>} : () -> tensor<f32>
  %zero = "tf.Const"() {value = dense<0.0> : tensor<f32>} : () -> tensor<f32>
  %last = "tf.Const"() {value = dense<-1> : tensor<i32>} : () -> tensor<i32>
  %centred = "tf.Sub"(%x, %mean) : (!rows, tensor<f32>) -> !rows
  %positive = "tf.Maximum"(%centred, %zero) : (!rows, tensor<f32>) -> !rows
  %total = "tf.Sum"(%positive, %last) {keep_dims = true} : (!rows, tensor<i32>) -> tensor<?x1xf32>
  %shares = "tf.RealDiv"(%positive, %total) : (!rows, tensor<?x1xf32>) -> !rows
  return %shares : !rows
}
