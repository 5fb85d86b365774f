module attributes {tf_saved_model.semantics, tfkiln.version = 1 : i64} {
  "tfkiln.signature"() {function = @add, inputs = ["rows"], key = "serving_default", outputs = ["total"]} : () -> () loc(unknown)
  "tfkiln.initializer"() {function = @initialize} : () -> () loc(unknown)
  func.func @add(%arg0: tensor<?x2xf32>) -> tensor<2xf32> {
    "tfl.call_once"() <{session_init_function = @initialize}> : () -> () loc(unknown)
    %0 = "tfl.var_handle"() <{container = "", shared_name = "total"}> : () -> tensor<!tf_type.resource> loc(fused["Sum:", "sum"])
    %1 = "tfl.read_variable"(%0) : (tensor<!tf_type.resource>) -> tensor<2xf32> loc(fused["Sum:", "sum"])
    %2 = "tfl.pseudo_const"() <{value = dense<0> : tensor<1xi32>}> : () -> tensor<1xi32> loc(fused["Sum:", "sum"])
    %3 = "tfl.sum"(%arg0, %2) <{keep_dims = false}> : (tensor<?x2xf32>, tensor<1xi32>) -> tensor<2xf32> loc(fused["Sum:", "sum"])
    %4 = tfl.add %1, %3 {fused_activation_function = "NONE"} : tensor<2xf32> loc(fused["AssignAddVariableOp:", "update"])
    "tfl.assign_variable"(%0, %4) : (tensor<!tf_type.resource>, tensor<2xf32>) -> () loc(fused["AssignAddVariableOp:", "update"])
    return %4 : tensor<2xf32> loc(fused["AssignAddVariableOp:", "update"])
  }
  func.func @initialize() {
    %0 = "tfl.pseudo_const"() <{value = dense<[1.000000e+00, 2.000000e+00]> : tensor<2xf32>}> : () -> tensor<2xf32> loc(unknown)
    %1 = "tfl.var_handle"() <{container = "", shared_name = "total"}> : () -> tensor<!tf_type.resource> loc(unknown)
    "tfl.assign_variable"(%1, %0) : (tensor<!tf_type.resource>, tensor<2xf32>) -> () loc(unknown)
    return loc(unknown)
  }
}
