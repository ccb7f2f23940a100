tools:
  - class_name: task.Weather
    config: {type: native}
    tool_schema:
      type: function
      function:
        name: weather
        description: The weather in a city.
        parameters: {type: object, properties: {city: {type: string}}, required: [city]}
